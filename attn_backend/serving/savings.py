"""Tell an operator how many reads shared prefixes save, without ever waiting for the device."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from attn_backend.plan import Plan
from attn_backend.spec import Batch

SAMPLE_SECONDS = 0.25
REPORT_SECONDS = 10.0


class SavingsMeter:
    """Counts on the device in a sample of the steps, since counting takes a few launches."""

    def __init__(self, device: torch.device, report: Callable[[str], object]) -> None:
        self._report = report
        self._on_gpu = device.type == "cuda"
        self._sample = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=self._on_gpu)
        self._saved = self._keys = 0
        self._sampled_at = self._reported_at = time.monotonic()

    def observe(self, plan: Plan, batch: Batch) -> None:
        """`plan` has just been updated with `batch`."""
        now = time.monotonic()
        if now < self._sampled_at + SAMPLE_SECONDS:
            return
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return
        self._sampled_at = now
        # The last sample has had time to land. If it has not, the one before counts twice.
        saved, keys = self._sample.tolist()
        self._saved, self._keys = self._saved + saved, self._keys + keys
        assert batch.seqused_k is not None
        counts = torch.stack([plan.saved_keys(), batch.seqused_k[: batch.requests].sum()])
        self._sample.copy_(counts, non_blocking=True)
        if now >= self._reported_at + REPORT_SECONDS:
            if self._saved:
                self._report(
                    f"attn_backend: shared prefixes saved {self._saved / self._keys:.1%} of key "
                    f"reads ({self._saved:,} of {self._keys:,} in a sample of steps)."
                )
            self._reported_at, self._saved, self._keys = now, 0, 0
