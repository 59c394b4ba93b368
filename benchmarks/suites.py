"""The kernel benchmark's suites: the cases of each, and who runs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.cases import Case, in_fp16, matching, other_heads, yardstick
from benchmarks.mla import mla
from benchmarks.sweep import sweep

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
    "sharp": Suite("logits that outgrow the softmax's reference", sharp, peers=("fa3",)),
    "mla": Suite("MLA's shapes", mla),
    "heads": Suite("other head sizes", other_heads),
    "sweep": Suite("seeded shapes", sweep, peers=("fa3",)),
    "families": Suite(
        "other cards' families on the yardstick's shapes, in fp16",
        lambda: in_fp16(yardstick()),
        peers=("triton",),
        families=("ampere", "turing", "pascal", "triton"),
    ),
}
