"""The cache formats side by side: the kernel benchmark's cases, and the tables of results."""

from __future__ import annotations

from dataclasses import replace

from benchmarks.cases import Case, Layer, yardstick
from benchmarks.results import Record
from benchmarks.speedups import mean, speedup, valid
from benchmarks.tables import RATIO, Rows, figure, quotient

FORMATS = (
    "bf16",
    "int8_per_token_head",
    "fp8_per_token_head",
    "fp8",
    "fp8_e5m2",
    "int_k8v4",
    "int4_per_token_head",
)
LEAST_DECODE_US = 40  # In a shorter call, the fixed costs hide the bytes.
KL = "{:.4f}"


def caches() -> list[Case]:
    """Each of the yardstick's shapes in each format."""
    shapes = {case.name.rpartition("/")[0]: case for case in yardstick()}
    return [
        replace(case, name=f"cache/{shape}/{kv}", kv=kv)
        for shape, case in shapes.items()
        for kv in FORMATS
    ]


def token_bytes(kv: str, head_size: int) -> int:
    return Case("", Layer(1, 1, head_size), (), kv).token_bytes


def share_of_bf16(kv: str) -> float:
    """At the smallest common head, where the scales weigh most."""
    return token_bytes(kv, 64) / token_bytes("bf16", 64)


def speed_rows(results: Record) -> Rows:
    rows = results["cases"]

    def over(baseline: str, kv: str, phase: str, least_us: float = 0) -> float | None:
        ratios = []
        for name, row in rows.items():
            shape, _, own = name.rpartition("/")
            other = rows.get(f"{shape}/{baseline}")
            if own == kv and row["phase"] == phase and other:
                us = valid(other, "ours")
                ratios.append(quotient(us, valid(row, "ours")) if us and us > least_us else None)
        return mean(ratios)

    table = [["Format", "Decode over FP8", "Prefill over bf16", "Over vLLM's Triton", "Worst"]]
    for kv in FORMATS:
        to_peer = [speedup(row) for name, row in rows.items() if name.endswith(f"/{kv}")]
        ratios = [over("fp8", kv, "decode", LEAST_DECODE_US), over("bf16", kv, "prefill")]
        ratios += [mean(to_peer), min(filter(None, to_peer), default=None)]
        table.append([kv, *(figure(ratio, RATIO) for ratio in ratios)])
    return table


def accuracy_rows(results: Record) -> Rows:
    kl = {(run["model"], run["cache"]): run["kl"] for run in results["runs"]}
    models = dict.fromkeys(model for model, _ in kl)
    header = ["Format", *(f"KL, {model.rpartition('/')[2]}" for model in models)]
    return [header] + [
        [kv, *(figure(kl.get((model, kv)), KL) for model in models)] for kv in FORMATS
    ]


def format_rows(speed: Record | None, accuracy: Record | None) -> Rows:
    """Bytes are those of a token and a KV head of 128."""
    table = [["Format", "Bytes"]]
    table += [[f"`{kv}`", str(token_bytes(kv, 128))] for kv in FORMATS]
    for part in filter(None, (accuracy and accuracy_rows(accuracy), speed and speed_rows(speed))):
        table = [[*row, *more[1:]] for row, more in zip(table, part, strict=True)]
    return table
