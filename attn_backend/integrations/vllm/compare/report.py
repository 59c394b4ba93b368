"""What `compare` found, as a table and as JSON."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from attn_backend.integrations.vllm import versions
from attn_backend.integrations.vllm.compare.agreement import Difference, allowance, is_within
from attn_backend.integrations.vllm.compare.workload import Workload, shared_fraction


@dataclass(frozen=True)
class Figures:
    backends: list[str]
    cache_formats: list[str]
    first_token_ms: float
    decode_tokens_per_s: float
    shared_decode_tokens_per_s: float
    cache_tokens: int


@dataclass(frozen=True, kw_only=True)
class Report:
    model: str
    card: str
    workload: Workload
    prompts_in_file: int
    stock: Figures
    ours: Figures
    difference: Difference
    """Of ours from stock."""
    noise: Difference
    """Of stock from itself."""
    notes: list[str]

    @property
    def allowed(self) -> Difference:
        return allowance(self.ours.cache_formats, self.noise)

    @property
    def agrees(self) -> bool:
        return is_within(self.difference, self.allowed)

    def as_json(self) -> str:
        work = self.workload
        record = {
            "model": self.model,
            "card": self.card,
            "vllm": versions.installed(),
            "workload": {
                "requests": len(work.separate),
                "prompts_in_file": self.prompts_in_file,
                "prompt_tokens": sum(map(len, work.separate)),
                "first_token_prompt_tokens": len(work.typical),
                "output_len": work.output_len,
                "shared_fraction": shared_fraction(work.shared),
            },
            "stock": asdict(self.stock),
            "attn_backend": asdict(self.ours),
            "logprobs": {
                "difference": _finite(self.difference),
                "stock_from_itself": _finite(self.noise),
                "allowed": _finite(self.allowed),
            },
            "agrees": self.agrees,
            "notes": self.notes,
        }
        return json.dumps(record, indent=2)

    def as_table(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = (
            "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for label, *cells in rows
        )
        title = f"{self.model} on {self.card}, with vLLM {versions.installed()}"
        return "\n".join([title, self._batch(), "", *table, "", *self.notes, self._verdict()])

    def _batch(self) -> str:
        work = self.workload
        count, lengths = len(work.separate), sorted(map(len, work.separate))
        span = " to ".join(f"{length:,}" for length in sorted({lengths[0], lengths[-1]}))
        source = "random"
        if self.prompts_in_file:
            source = f"{count} of your {self.prompts_in_file}"
        return f"Batch of {count}: {span} tokens in and {work.output_len} out. Prompts: {source}."

    def _rows(self) -> list[tuple[str, ...]]:
        stock, ours, work = self.stock, self.ours, self.workload

        def figure(label: str, field: str, digits: int, gain: int = 1) -> tuple[str, ...]:
            theirs, our = getattr(stock, field), getattr(ours, field)
            cells = (f"{value:,.{digits}f}" for value in (theirs, our))
            return label, *cells, f"{(our / theirs) ** gain:.2f}x"

        def gap(label: str, field: str) -> tuple[str, ...]:
            values = (getattr(each, field) for each in (self.noise, self.difference, self.allowed))
            noise, found, allowed = (f"{value:.4f}" for value in values)
            return label, noise, found, f"limit {allowed}"

        shared = f"{shared_fraction(work.shared):.0%}"
        tops = (f"{each.same_top_token:.1%}" for each in (self.noise, self.difference))
        return [
            ("", "stock", "attn_backend", "our gain"),
            ("Backend", *("+".join(each.backends) for each in (stock, ours)), ""),
            ("Cache format", *("+".join(each.cache_formats) for each in (stock, ours)), ""),
            figure(f"Time to first token, {len(work.typical):,} in, ms", "first_token_ms", 1, -1),
            figure("Decode, no shared prefix, tokens/s", "decode_tokens_per_s", 1),
            figure(f"Decode, {shared} shared prefix, tokens/s", "shared_decode_tokens_per_s", 1),
            figure("Cache capacity, tokens", "cache_tokens", 0),
            gap("Logprobs' gap from stock, mean", "mean"),
            gap("Logprobs' gap from stock, worst request", "worst_request"),
            ("Same top token as stock", *tops, ""),
        ]

    def _verdict(self) -> str:
        cache = f"the {'+'.join(self.ours.cache_formats)} cache"
        if self.agrees:
            return f"The logprobs agree, within what {cache} explains."
        return f"FAILED: the logprobs disagree by more than {cache} explains."


def _finite(difference: Difference) -> dict[str, Any]:
    """JSON has no infinity."""
    return {name: x if math.isfinite(x) else None for name, x in asdict(difference).items()}
