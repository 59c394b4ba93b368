"""Launch the indexer's CUDA kernels, `csrc/kernels/indexer/`."""

from __future__ import annotations

import torch

from attn_backend.jit.driver import Kernel
from attn_backend.jit.source import Source, config_header
from attn_backend.jit.structs import layout
from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.sm90.target import wgmma_widths
from attn_backend.kernels.cuda.variant import PLANNER_THREADS, Target
from attn_backend.kernels.indexer import COLUMNS, MOST_HEADS, Tokens

MOST_SCORES = 2**26
"""At once, as float32. A step with more is picked some tokens at a time."""
_THREADS = {"score": 128, "top_k": PLANNER_THREADS, "slots": 512}
_HEAD_TILE_BYTES = 2 * COLUMNS * MOST_HEADS
_LEAST_SPLIT_KEYS = 512  # A warp first loads all of q, which is as large as 64 keys.
_UNUSED = dict.fromkeys(
    ("q", "weights", "keys", "scores", "slots", "key_page_stride", "score_stride", "splits"), 0
)


def _scoring_blocks(isa: int) -> int:
    """On one SM. wgmma reads q from shared memory, which leaves registers for a third."""
    return 3 if isa == 90 else 2


def sources(isa: int, heads: int) -> dict[str, Source]:
    config = config_header(isa=isa, heads=heads, blocks_per_sm=_scoring_blocks(isa))
    config += wgmma_widths({heads} if isa == 90 else set())
    return {name: Source(f"indexer/{name}", config) for name in _THREADS}


class CudaIndexer:
    def __init__(self, target: Target, device: torch.device, heads: int) -> None:
        self._blocks = _scoring_blocks(target.isa) * describe(device).multiprocessors
        self._starts_early = target.starts_early
        self._layout = layout("kernels/indexer/params.cuh", "IndexerParams")
        sizes = [self._layout.size]
        self._kernels = {
            name: Kernel(
                source,
                target.arch,
                device.index,
                threads=_THREADS[name],
                parameter_sizes=sizes,
                shared_bytes=_HEAD_TILE_BYTES * (name == "score" and target.isa == 90),
            )
            for name, source in sources(target.isa, heads).items()
        }

    def pick(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        keys: torch.Tensor,
        tokens: Tokens,
        positions: torch.Tensor,
    ) -> None:
        q, weights = q.contiguous(), weights.contiguous()
        stride = max(tokens.longest + -tokens.longest % 4, 4)
        rows = max(min(MOST_SCORES // stride, len(q)), 1)
        scores = weights.new_empty(rows, stride)
        for first in range(0, len(q), rows):
            count = min(rows, len(q) - first)
            splits = max(min(self._blocks // count, tokens.longest // _LEAST_SPLIT_KEYS), 1)
            arguments = _arguments(tokens, positions, first) | {
                "q": q.data_ptr() + first * q.stride(0),
                "weights": weights.data_ptr() + 4 * first * weights.stride(0),
                "keys": keys.data_ptr(),
                "key_page_stride": keys.stride(0),
                "scores": scores.data_ptr(),
                "score_stride": stride,
                "splits": splits,
            }
            if tokens.longest > positions.shape[1]:
                self._launch("score", count * splits, arguments)
            self._launch("top_k", count, arguments)

    def locate(self, positions: torch.Tensor, tokens: Tokens, slots: torch.Tensor) -> None:
        if len(positions):
            arguments = _arguments(tokens, positions, 0) | {"slots": slots.data_ptr()}
            self._launch("slots", len(positions), arguments)

    def _launch(self, name: str, blocks: int, arguments: dict[str, int]) -> None:
        early = self._starts_early and name == "score"
        self._kernels[name].launch(blocks, self._layout.pack(arguments), early=early)


def _arguments(tokens: Tokens, positions: torch.Tensor, first: int) -> dict[str, int]:
    """For the tokens from `first` on."""
    return _UNUSED | {
        "requests": tokens.requests.data_ptr() + 4 * first,
        "lengths": tokens.lengths.data_ptr() + 4 * first,
        "block_table": tokens.block_table.data_ptr(),
        "table_stride": tokens.block_table.stride(0),
        "page_size": tokens.page_size,
        "positions": positions.data_ptr() + 4 * first * positions.shape[1],
        "top_k": positions.shape[1],
    }
