"""Attention on the cache of transformers' continuous batching.

A layer calls `cache.update`, then its attention function. Here `update` only tells the attention
function, through the layer's keywords, where the keys lie:

- Full attention stores the new tokens and reads the pages in place. A step of decodes comes with a
  block table. Any other step comes with `read_index`, in which `extend_indices` has listed pages
  where transformers would list rows.
- A window's ring buffer and MLA's latents are gathered by transformers, and attended to as packed.

Nothing here reads a tensor on the host, and a step depends on no number that transformers leaves
out of its CUDA graphs' keys.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from attn_backend.call import readable
from attn_backend.checks import is_aligned
from attn_backend.kernels.cards import describe
from attn_backend.kernels.selection import select
from attn_backend.plan import Plan
from attn_backend.serving.cache import PagedCache
from attn_backend.serving.plans import LayerSpec, StepPlanner
from attn_backend.serving.settings import EngineSettings
from attn_backend.spec import MAX_KEYS, Batch, Problem, Scoring

Tensor = torch.Tensor

# What the manager passes to a model for the cache and the sampler.
_STEP_KEYWORDS = (
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "read_index",
    "write_index",
    "block_table",
    "logits_indices",
    "logits_processor_args",
    "logits_to_keep",
)


def refusal(cause: str, way_out: str = "") -> ValueError:
    return ValueError(
        f"attn_backend cannot batch this model continuously: {cause}; "
        f"{way_out}use generate(), or serve with --no-continuous-batching"
    )


@dataclass
class _Step:
    """What the layers of one kind share in a forward pass."""

    batch: Batch
    longest_query: int
    slots: Tensor | None = None
    """Where the new tokens go, if the layers read in place."""
    plans: dict[Problem, Plan] = field(default_factory=dict)


@dataclass(frozen=True)
class PagedLayer:
    """One layer in one step, on its way from `cache.update` to the attention function."""

    owner: PagedLayers
    index: int
    step: _Step
    new_tokens: tuple[Tensor, Tensor]

    @torch.compiler.disable
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        sinks: Tensor | None,
        softcap: float,
    ) -> Tensor:
        """From [1, heads, tokens, columns] to [1, tokens, heads, columns]."""
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scoring = Scoring(softmax_scale=scale, sinks=sinks)
        return self.owner.attend(self, (query, key, value), scoring, softcap)


class PagedLayers:
    """All the layers that use one `PagedAttentionCache`. It holds no reference to that cache."""

    def __init__(self, cache: Any, max_requests: int) -> None:
        self._groups = list(cache.cache_allocators.values())
        self._group_of = cache.layer_to_allocator
        self._dtype = cache.dtype
        self._settings = EngineSettings(
            device=cache.cache_tensor.device,
            max_requests=min(max_requests, cache.max_batch_tokens),
            max_tokens=cache.max_batch_tokens,
            max_decode_query_len=1,
            mixed_graphs=False,
            varlen_decode_graphs=False,
            batch_invariant=False,
            scratch_owner=object(),
            share_prefixes=any(group.use_block_sharing for group in self._groups),
        )
        self._planners: dict[Problem, StepPlanner] = {}
        self._caches: dict[int, PagedCache] = {}
        self._steps: dict[int, _Step] = {}  # by group
        self._awaited: int | None = None  # the layer that has updated, and has yet to attend

    def extend_indices(
        self,
        request_id: str,
        past_length: int,
        query_length: int,
        read_index: list[list[int]] | None,
        write_index: list[list[int]],
    ) -> None:
        """Add a request to each group's lists, on the host."""
        request = (request_id, past_length, query_length)
        for group in self._groups:
            write_index[group.index] += group.get_write_indices(*request)
            if read_index is not None:
                in_place = group.supports_block_table
                reads = _pages(group, *request) if in_place else group.get_read_indices(*request)
                read_index[group.index] += reads

    def update(
        self,
        gather: Callable[..., tuple[Tensor, Tensor]],
        key: Tensor,
        value: Tensor,
        layer: int,
        keywords: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        """In place of `gather`, which is transformers' own. It replaces the step's `keywords`."""
        if (skipped := self._awaited) is not None:
            self._awaited = None
            raise refusal(f"layer {skipped} does not pass its keywords on to our attention")
        if "read_index" not in keywords:
            raise refusal(f"the step's keywords do not reach layer {layer}")
        group = self._group_of[layer]
        if layer == group.layer_indices[0]:
            self._steps[group.index] = _step(group, keywords)
        step = self._steps[group.index]
        if step.slots is None:
            keywords["read_index"] = _without_excess_padding(group, keywords)
            key, value = gather(key, value, layer, keywords)
        for name in _STEP_KEYWORDS:
            keywords.pop(name, None)
        keywords["paged_layer"] = PagedLayer(self, layer, step, (key, value))
        self._awaited = layer
        return key, value

    def attend(
        self, layer: PagedLayer, tensors: tuple[Tensor, ...], scoring: Scoring, softcap: float
    ) -> Tensor:
        self._awaited = None
        group, step = self._group_of[layer.index], layer.step
        q, k, v = (readable(x[0].transpose(0, 1).to(self._dtype)) for x in tensors)
        window = getattr(group, "sliding_window", 0)
        problem = Problem(
            q_heads=q.shape[1],
            kv_heads=k.shape[1],
            head_size=q.shape[2],
            value_size=v.shape[2],
            q_dtype=self._dtype,
            kv_dtype=self._dtype,
            out_dtype=self._dtype,
            page_size=None if step.slots is None else group.tokens_per_page,
            window=(window - 1, 0),
            softcap=softcap,
            aligned=all(map(is_aligned, (q, k, v))),
        )
        # The rows that pad a step belong to no request, and the kernels leave them as they are.
        out = q.new_full((len(q), problem.q_heads, problem.value_size), 0)
        if step.slots is not None:
            if tensors[1] is not layer.new_tokens[0] or tensors[2] is not layer.new_tokens[1]:
                raise refusal(f"layer {layer.index} changes its keys or values after the cache")
            cache = self._cache(layer.index, problem)
            cache.write(k, v, step.slots)
            k, v = cache.keys, cache.values
        self._plan(step, LayerSpec(problem, scoring)).run(q, k, v, scoring, out=out)
        return out[None]

    def _plan(self, step: _Step, layer: LayerSpec) -> Plan:
        """transformers runs a step before it captures one, so nothing compiles in a capture."""
        problem, settings = layer.problem, self._settings
        if problem not in step.plans:
            if problem not in self._planners:
                limits = settings.step_limits
                self._planners[problem] = StepPlanner({problem: layer}, limits, settings)
            plans = self._planners[problem].update(step.batch, step.longest_query)
            step.plans[problem] = plans.launches[problem][0]
        return step.plans[problem]

    def _cache(self, layer: int, problem: Problem) -> PagedCache:
        if layer not in self._caches:
            group = self._group_of[layer]
            keys, values = group.get_cache_for_block_table(layer)
            rows = [(problem.kv_heads, size) for size in (problem.head_size, problem.value_size)]
            if rows != [keys.shape[2:], values.shape[2:]]:
                raise refusal(
                    f"layer {layer} has keys and values of {rows[0]} and {rows[1]}, "
                    f"but transformers' cache holds {tuple(keys.shape[2:])}"
                )
            family = select(describe(keys.device), problem)
            self._caches[layer] = PagedCache(
                group.cache_tensor, keys, values, (keys, values), None, None, family
            )
        return self._caches[layer]


def _pages(group: Any, request_id: str, past_length: int, query_length: int) -> list[int]:
    """A block holds a page of keys and one of values for each layer, so page ids have gaps."""
    size = group.tokens_per_page
    blocks = group.block_table[request_id][: -(-(past_length + query_length) // size)]
    return [block * group.block_physical_stride // size for block in blocks]


def _step(group: Any, keywords: dict[str, Any]) -> _Step:
    """Padding adds requests that have neither queries nor keys."""
    edges, key_edges = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"][group.layer_type]
    requests, size = len(edges) - 1, group.tokens_per_page
    reads = keywords["read_index"][group.index]
    tables = keywords["block_table"]
    if tables is None and not (group.supports_block_table and len(reads)):
        # With nothing to read, the step's own tokens are all the keys.
        batch = Batch(requests=requests, cu_seqlens_q=edges, cu_seqlens_k=key_edges)
        return _Step(batch, keywords["max_length_q"])

    lengths = key_edges.diff()
    if tables is None:
        longest = min(keywords["max_length_k"][group.layer_type], MAX_KEYS - size)
        table = _block_table(reads, (lengths + (size - 1)) // size, -(-longest // size))
        slots = keywords["write_index"][group.index]
    else:
        table = tables[group.index, :, : MAX_KEYS // size]
        slots = _last_slots(table, lengths, size)
    batch = Batch(requests=requests, cu_seqlens_q=edges, block_table=table, seqused_k=lengths)
    return _Step(batch, keywords["max_length_q"], slots)


def _block_table(pages: Tensor, counts: Tensor, columns: int) -> Tensor:
    """`pages` lists each request's in turn. A row runs on past its request's last key."""
    starts = counts.cumsum(0) - counts
    places = starts[:, None] + torch.arange(columns, device=pages.device)
    return pages[places.clamp_(max=len(pages) - 1)].int()


def _last_slots(table: Tensor, lengths: Tensor, page_size: int) -> Tensor:
    """The slot of each request's last key, or -1 where it has none."""
    last = lengths.long() - 1
    page = table.gather(1, (last.clamp(min=0) // page_size)[:, None])[:, 0]
    return (page.long() * page_size + last % page_size).masked_fill_(last < 0, -1)


def _without_excess_padding(group: Any, keywords: dict[str, Any]) -> list[Tensor]:
    """transformers pads a window's `read_index` to the length that full attention would read."""
    reads = list(keywords["read_index"])
    if window := getattr(group, "sliding_window", 0):
        requests, tokens = len(keywords["cu_seq_lens_q"]) - 1, len(keywords["write_index"][0])
        reads[group.index] = reads[group.index][: requests * (window - 1) + tokens]
    return reads
