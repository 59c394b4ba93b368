"""The kernel benchmark's suites: the cases of each, and who runs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.caches import caches
from benchmarks.cases import Case, in_fp16, matching, other_heads, yardstick
from benchmarks.contenders import UNSHARED
from benchmarks.mla import mla, sparse
from benchmarks.shared import shared
from benchmarks.sweep import sweep, trees

SHARP_LOGITS = {
    "bf16": ("normal", "q-times-10", "q-times-30", "falling"),
    "fp8": ("normal", "q-times-10", "q-times-30"),  # FP8 has too few bits to hold a long ramp.
}


@dataclass(frozen=True)
class Suite:
    about: str
    cases: Callable[[], list[Case]]
    peers: tuple[str, ...] = ("fa3", "triton", "flashmla")
    families: tuple[str, ...] = ()
    """Families of ours that are forced side by side, in place of the card's own."""
    back_to_back: bool = False
    """Whether its calls follow one another, whatever the method."""


def sharp() -> list[Case]:
    """A prompt and a decode of the yardstick at heads of 64 and 128, on each kind of logits."""
    shapes = matching(yardstick(), [r"^(gptoss-full|llama8b)/(prefill-1x8k|decode-64x2k)/"])
    return [
        replace(case, name=f"{logits}/{case.name}", logits=logits)
        for case in shapes
        for logits in SHARP_LOGITS[case.kv]
    ]


SUITES = {
    "yardstick": Suite("the 72 fixed cases", yardstick),
    "shared": Suite(
        "20 batches with shared prefixes", shared, ("fa3", UNSHARED), back_to_back=True
    ),
    "caches": Suite("the yardstick's shapes in every cache format", caches, peers=("triton",)),
    "sharp": Suite("logits that outgrow the softmax's reference", sharp, peers=("fa3",)),
    "mla": Suite("MLA's shapes", mla),
    "sparse": Suite("sparse MLA: 2,048 keys for each query", sparse),
    "heads": Suite("other head sizes", other_heads),
    "sweep": Suite("seeded shapes", sweep, peers=("fa3",)),
    "trees": Suite("seeded shapes with seeded trees of prefixes", trees, ("fa3", UNSHARED)),
    "families": Suite(
        "other cards' families on the yardstick's shapes, in fp16",
        lambda: in_fp16(yardstick()),
        peers=("triton",),
        families=("ampere", "turing", "pascal", "triton"),
    ),
}
