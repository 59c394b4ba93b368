"""Checks on tensors' types, shapes, strides and devices. None waits for a GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from attn_backend.kv import DS_MLA, DS_MLA_BYTES, KV_FORMATS, SCALE_BYTES, head_sizes
from attn_backend.overlap import overlaps_itself
from attn_backend.spec import (
    FLOATS,
    FP8_CACHES,
    FP8S,
    MAX_KEYS,
    MAX_TOKENS,
    Batch,
    CacheWrite,
    Limits,
    Operands,
    Problem,
    Scoring,
    check_compact_sizes,
    check_count,
    check_scale,
)

ALIGNMENT = 16  # bytes


class AtLeast(NamedTuple):
    """A dimension that may be longer than needed."""

    size: int

    def __str__(self) -> str:
        return f">={self.size}" if self.size else "any"


ANY = AtLeast(0)
Shape = tuple[int | AtLeast, ...]


def is_aligned(tensor: torch.Tensor, alignment: int = ALIGNMENT) -> bool:
    """Whether the address and every outer stride are multiples of `alignment` bytes."""
    outer = math.gcd(*tensor.stride()[:-1]) * tensor.itemsize
    return (tensor.data_ptr() | outer) % alignment == 0


def is_aligned_cache(k: torch.Tensor, v: torch.Tensor, kv_format: str | None) -> bool:
    """A compact cache is copied whole runs at a time, so one head's page must be a single piece."""
    if kv_format not in KV_FORMATS:
        return is_aligned(k) and is_aligned(v)
    if k.dim() != 4 or k.stride() != v.stride() or v.data_ptr() != k.data_ptr() + k.shape[3]:
        return False
    starts = k.data_ptr() | k.stride(0) | (k.stride(2) if k.shape[2] > 1 else 0)
    return starts % ALIGNMENT == 0 and k.stride(1) == k.shape[3] + v.shape[3]


def _check_scale_alignment(**caches: torch.Tensor) -> None:
    for name, cache in caches.items():
        if not is_aligned(cache, SCALE_BYTES):
            raise ValueError(f"{name} has rows off a {SCALE_BYTES}-byte boundary; use new_cache")


def as_tensor(name: str, value: object) -> torch.Tensor:
    """`value`, which must be a tensor."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor; pass its values(), and offsets as cu_seqlens")
    if value.layout != torch.strided:
        raise TypeError(f"{name} is a {value.layout} tensor; pass its to_dense()")
    return value


def check_record(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


def check_tensor(
    name: str,
    value: object,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    *shapes: Shape,
    any_strides: bool = False,
) -> torch.Tensor:
    """`value`, which must have one of `shapes` and, unless waived, a contiguous last dimension."""
    tensor = as_tensor(name, value)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if tensor.device != device:
        raise _misplaced(name, tensor, device)
    actual = tensor.shape
    for shape in shapes:
        if _fits(actual, shape):
            break
    else:
        wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise ValueError(f"{name} has shape {list(actual)}; it must be {wanted}")
    if not any_strides and tensor.stride(-1) != 1 and actual[-1] > 1 and tensor.numel():
        raise ValueError(
            f"{name} has strides {list(tensor.stride())}; its last dimension must be contiguous"
        )
    return tensor


def check_one_device(**values: object) -> None:
    """For an operator's fake, which PyTorch also runs on real tensors if one is on meta."""
    tensors = {name: x for name, x in values.items() if isinstance(x, torch.Tensor)}
    device = next(iter(tensors.values())).device
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise _misplaced(name, tensor, device)


def _misplaced(name: str, tensor: torch.Tensor, device: torch.device) -> ValueError:
    return ValueError(f"{name} is on {tensor.device}; move it to {device}, with the rest")


def _fits(actual: torch.Size, shape: Shape) -> bool:
    if len(actual) != len(shape):
        return False
    for size, wanted in zip(actual, shape, strict=True):
        if size < wanted.size if isinstance(wanted, AtLeast) else size != wanted:
            return False
    return True


def _check_writable(name: str, tensor: torch.Tensor) -> None:
    if overlaps_itself(tensor):
        raise ValueError(f"{name} is an expanded view, or its rows otherwise overlap; clone it")


def check_limits(problem: Problem, limits: Limits) -> None:
    """The kernels count rows in 32 bits."""
    check_record("problem", problem, Problem)
    check_record("limits", limits, Limits)
    rows = (limits.tokens + limits.requests) * problem.q_heads
    check_count("(tokens + requests) * query heads", rows, 1)


def check_batch(batch: Batch, problem: Problem, limits: Limits, device: torch.device) -> None:
    """Raise unless `batch` is in one of the three layouts, and within `limits`."""
    check_count("batch.requests (bounded by limits.requests)", batch.requests, 0, limits.requests)
    unwanted: tuple[str, ...]
    needed: tuple[str, ...]
    if problem.indexed:
        layout, needed = "indexed", ("indices",)
        unwanted = ("cu_seqlens_q", "cu_seqlens_k", "block_table", "seqused_q", "leftpad_k")
    elif batch.indices is not None:
        raise ValueError("indices need a plan with Problem(indexed=True)")
    elif problem.page_size is not None:
        layout, unwanted = "paged", ("cu_seqlens_k",)
        needed = ("cu_seqlens_q", "block_table", "seqused_k")
    elif batch.cu_seqlens_q is not None:
        layout, needed, unwanted = "packed", ("cu_seqlens_k",), ("block_table",)
    else:
        layout, needed, unwanted = "padded", (), ("cu_seqlens_k", "block_table")
    for name in needed:
        if getattr(batch, name) is None:
            raise ValueError(f"the {layout} layout needs {name}")
    for name in unwanted:
        if getattr(batch, name) is not None:
            raise ValueError(f"{name} has no meaning in the {layout} layout; leave it out")

    if layout == "padded":
        longest = MAX_TOKENS  # An empty batch has no rows, whatever its shape.
        if batch.requests:
            longest = min(limits.query_len or limits.tokens, limits.tokens // batch.requests)
        check_count("batch.padded_queries (bounded by limits)", batch.padded_queries, 0, longest)
        check_count("batch.padded_keys", batch.padded_keys, 0)
    elif batch.padded_queries or batch.padded_keys:
        raise ValueError(f"padded_queries and padded_keys must be 0 in the {layout} layout")

    each, edges = AtLeast(batch.requests), AtLeast(batch.requests + 1)
    lengths: tuple[tuple[str, torch.Tensor | None, Shape], ...] = (
        ("cu_seqlens_q", batch.cu_seqlens_q, (edges,)),
        ("cu_seqlens_k", batch.cu_seqlens_k, (edges,)),
        ("block_table", batch.block_table, (each, ANY)),
        ("indices", batch.indices, (each, ANY)),
        ("seqused_q", batch.seqused_q, (each,)),
        ("seqused_k", batch.seqused_k, (each,)),
        ("leftpad_k", batch.leftpad_k, (each,)),
    )
    for name, tensor, shape in lengths:
        if tensor is not None:
            check_tensor(name, tensor, (torch.int32,), device, shape)
    if batch.indices is not None:
        check_count("batch.requests (bounded by limits.tokens)", batch.requests, 0, limits.tokens)
        check_count("the indices of a query", batch.indices.shape[1], 0, MAX_KEYS)


def check_operands(
    operands: Operands, batch: Batch, problem: Problem, limits: Limits, device: torch.device
) -> None:
    """Raise unless the tensors are those that `problem` and `batch` describe."""
    query_rows: Shape
    key_rows: Shape
    if problem.indexed:
        query_rows, key_rows = (AtLeast(batch.requests),), (ANY, problem.page_size or 0)
    elif batch.cu_seqlens_q is None:
        query_rows = (batch.requests, batch.padded_queries)
        key_rows = (batch.requests, batch.padded_keys)
    else:
        query_rows = (ANY,)
        key_rows = (ANY,) if problem.page_size is None else (ANY, problem.page_size)

    q_shape = (*query_rows, problem.q_heads, problem.head_size)
    q = check_tensor("q", operands.q, (problem.q_dtype,), device, q_shape)
    k_shape = (*key_rows, problem.kv_heads, problem.key_format.width(problem.head_size))
    k = check_tensor("k", operands.k, (problem.kv_dtype,), device, k_shape)
    v_shape = (*k.shape[:-1], problem.value_format.width(problem.value_size))
    v = check_tensor("v", operands.v, (problem.kv_dtype,), device, v_shape)
    out_shape = (*q.shape[:-1], problem.value_size)
    out = check_tensor("out", operands.out, (problem.out_dtype,), device, out_shape)
    _check_writable("out", out)

    if (tokens := q.shape[:-2].numel()) > limits.tokens:
        raise ValueError(f"q has {tokens} rows, but the plan's limits.tokens is {limits.tokens}")
    if problem.indexed:
        check_count("the slots of an indexed cache", k.shape[:2].numel(), 0)
    else:
        _check_key_room(k, batch, limits)
    if operands.lse is not None:
        lse = check_tensor("lse", operands.lse, (torch.float32,), device, lse_shape(q))
        if not lse.is_contiguous():
            raise ValueError(f"lse has strides {list(lse.stride())}; it must be contiguous")
    if problem.latent and not is_latent(k, v):
        raise ValueError("v is not a view of k's leading columns; plan with Problem(latent=False)")
    in_rows = {"q": q, "k": k, "v": v, "out": out}
    if problem.kv_format is not None:
        _check_scale_alignment(k=k, v=v)
    if problem.compact:
        del in_rows["k"], in_rows["v"]
        if problem.aligned and not is_aligned_cache(k, v, problem.kv_format):
            raise ValueError(
                "k and v do not lie as new_cache lays them out; use it, or plan with "
                "Problem(aligned=False)"
            )
    if problem.aligned:
        for name, tensor in in_rows.items():
            if not is_aligned(tensor):
                raise ValueError(
                    f"{name} has rows that do not start on a {ALIGNMENT}-byte boundary; "
                    "copy it, or plan with Problem(aligned=False)"
                )


def _check_key_room(k: torch.Tensor, batch: Batch, limits: Limits) -> None:
    """Lengths lie on the device, so without a bound only the room for them shows an excess."""
    room = k.shape[-3] * (1 if batch.block_table is None else batch.block_table.shape[1])
    if limits.key_len is None and room > MAX_KEYS:
        raise ValueError(
            f"a request may have {MAX_KEYS} keys, but there is room for {room}; "
            "if none has more, say so with max_seqlen_k (limits.key_len)"
        )


def is_latent(k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether `v` is `k[..., :n]`, given that their other dimensions agree."""
    return v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.shape[-1] <= k.shape[-1]


def lse_shape(q: torch.Tensor) -> tuple[int, ...]:
    """[heads, tokens] for packed rows, and [batch, heads, rows] for padded ones."""
    *batch, rows, heads, _ = q.shape
    return (*batch, heads, rows)


def check_scoring(scoring: Scoring, requests: int, problem: Problem, device: torch.device) -> None:
    """Raise unless `scoring` has a factor for each of the requests and heads."""
    check_record("scoring", scoring, Scoring)
    float32, each = (torch.float32,), AtLeast(requests)
    if scoring.request_scales is not None:
        check_tensor("request_scales", scoring.request_scales, float32, device, (each,))
    if scoring.sinks is not None:
        check_tensor("sinks", scoring.sinks, FLOATS, device, (problem.q_heads,))
    if problem.alibi != (scoring.alibi_slopes is not None):
        raise ValueError("alibi_slopes must be given exactly when the plan's Problem has alibi")
    if scoring.alibi_slopes is not None:
        heads = problem.q_heads
        check_tensor("alibi_slopes", scoring.alibi_slopes, float32, device, (heads,), (each, heads))
    for name in ("q_descale", "k_descale", "v_descale"):
        heads = problem.kv_heads
        _check_descale(name, getattr(scoring, name), device, (heads,), (each, heads))
    if scoring.out_descale is not None and problem.out_dtype not in FP8S:
        raise ValueError(f"out_descale applies to an FP8 out only, not to {problem.out_dtype}")
    _check_descale("out_descale", scoring.out_descale, device)


def _check_descale(name: str, value: object, device: torch.device, *shapes: Shape) -> None:
    if value is not None:
        check_tensor(name, value, (torch.float32,), device, (), (1,), *shapes, any_strides=True)


def check_cache_write(write: CacheWrite) -> None:
    """Raise unless the new tokens fit the caches."""
    device = as_tensor("key_cache", write.key_cache).device
    some = AtLeast(1)
    stored = (*FLOATS, *FP8_CACHES) if write.kv_format is None else (torch.uint8,)
    if write.kv_format is None and write.key_cache.dtype == torch.uint8:
        raise TypeError("key_cache is torch.uint8; for a compact cache, pass its kv_format")
    keys = check_tensor("key_cache", write.key_cache, stored, device, (ANY, some, some, some))
    values = check_tensor(
        "value_cache", write.value_cache, (keys.dtype,), device, (*keys.shape[:3], some)
    )
    _check_writable("key_cache", keys)
    _check_writable("value_cache", values)
    tokens = AtLeast(len(check_tensor("slots", write.slots, (torch.int64,), device, (ANY,))))
    heads, (head_size, value_size) = keys.shape[2], head_sizes(keys, values, write.kv_format)
    if write.kv_format is not None:
        check_compact_sizes(write.kv_format, head_size, value_size)
        _check_scale_alignment(key_cache=keys, value_cache=values)
    if write.kv_format == DS_MLA:
        latent_shape = (*keys.shape[:3], DS_MLA_BYTES)
        for name, cache in (("key_cache", keys), ("value_cache", values)):
            check_tensor(name, cache, stored, device, latent_shape)
        if not is_latent(keys, values):
            raise ValueError(f"in {DS_MLA!r} key_cache and value_cache are one; pass it twice")
    dtypes = (keys.dtype,) if keys.dtype in FLOATS else FLOATS
    key = check_tensor("key", write.key, dtypes, device, (tokens, heads, head_size))
    check_tensor("value", write.value, (key.dtype,), device, (tokens, heads, value_size))
    for name, descale in (("k_descale", write.k_descale), ("v_descale", write.v_descale)):
        if descale is not None and write.kv_format is not None:
            raise ValueError(f"each row of {write.kv_format} has its own scale; leave {name} out")
        if descale is not None and keys.dtype not in FP8_CACHES:
            raise ValueError(f"{name} applies to FP8 caches only, and this one is {keys.dtype}")
        _check_descale(name, descale, device, (keys.shape[2],))
        if descale is not None:
            check_scale(descale, name)
