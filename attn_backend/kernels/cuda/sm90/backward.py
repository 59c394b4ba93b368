"""Launch `hopper`'s backward pass. Nothing here waits for the device."""

from __future__ import annotations

import threading
from functools import lru_cache

import torch

from attn_backend.jit.driver import Kernel
from attn_backend.jit.recording import current, temporary
from attn_backend.jit.structs import Layout, layout
from attn_backend.kernels.cards import describe
from attn_backend.kernels.cuda.arguments import address, byte_strides, scale_arguments
from attn_backend.kernels.cuda.sm90 import backward_tuning as tuning
from attn_backend.kernels.cuda.sm90.backward_tuning import HELD_ROWS, LARGEST_HEAD, ROW_THREADS
from attn_backend.kernels.cuda.sm90.target import ARCH
from attn_backend.kernels.cuda.sm90.tensor_maps import MAP_BYTES, tensor_map
from attn_backend.kernels.gradients import LARGE_LSE, Gradients, logit_noise
from attn_backend.spec import Batch, Limits, Operands, Problem, Scoring

# These mirror `csrc/kernels/sm90/backward/`; a test holds them equal.
TILE_BYTES = 48
STATISTICS_BYTES = 784  # of 64 rows

_BOX = (64, 1, 64)
_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "leftpad_k")
_STRIDES = {
    name: tuple(f"{name}_{axis}_stride" for axis in ("request", "token", "head"))
    for name in ("q", "d_out", "k", "v", "out")
}


def refusal(problem: Problem) -> str | None:
    if problem.q_dtype != torch.bfloat16:  # Small gradients of the logits would underflow.
        return f"it takes bfloat16, not {problem.q_dtype}"
    if (size := max(problem.head_size, problem.value_size)) > LARGEST_HEAD:
        return f"it takes heads of at most {LARGEST_HEAD}, not {size}"
    return None


def backward(
    problem: Problem,
    limits: Limits,
    batch: Batch,
    scoring: Scoring,
    operands: Operands,
    gradients: Gradients,
) -> None:
    q, k, v, out, lse = operands
    assert lse is not None
    d_out = gradients.out.contiguous() if 0 in gradients.out.stride() else gradients.out
    has_keys = k.numel() > 0
    if batch.cu_seqlens_q is not None or not has_keys:  # Some tokens may belong to no request.
        gradients.clear()
    elif current.recording:
        current.recording.given += (*operands, d_out, *gradients[1:], *vars(batch).values())
        current.recording.given += vars(scoring).values()
        current.recording.ready = lambda: True
    needs_order = gradients.deterministic or problem.batch_invariant
    deterministic = needs_order or not tuning.unordered_pays(problem, limits, k)
    kernels, fixed = _load(problem, deterministic, q.device, threading.get_ident())

    query_tiles, key_tiles = _tiles(q, batch), _tiles(k, batch) * has_keys
    row_tiles = query_tiles * problem.q_heads
    sums_bytes = 0 if deterministic else row_tiles * HELD_ROWS * tuning.columns(problem) * 4
    lists_start = sums_bytes + row_tiles * 2 * STATISTICS_BYTES
    scratch_bytes = lists_start + (query_tiles + key_tiles) * TILE_BYTES
    scratch = temporary(scratch_bytes, torch.uint8, q.device)
    start = scratch.data_ptr()
    arguments = fixed | {
        **scale_arguments(scoring),
        "requests": batch.requests,
        "padded_queries": batch.padded_queries,
        "padded_keys": batch.padded_keys,
        "lse_tokens": lse.shape[-1],
        "lse": lse.data_ptr(),
        "d_lse": address(gradients.lse),
        "d_q": gradients.q.data_ptr(),
        "d_k": gradients.k.data_ptr(),
        "d_v": gradients.v.data_ptr(),
        "delta": gradients.delta.data_ptr(),
        "d_sinks": address(gradients.sinks),
        "query_tiles": query_tiles,
        "key_tiles": key_tiles,
        "query_sums": 0 if deterministic else start,
        "statistics": start + sums_bytes,
        "query_list": start + lists_start,
        "key_list": start + lists_start + query_tiles * TILE_BYTES,
    }
    for name in _LENGTHS:
        arguments[name] = address(getattr(batch, name))
    for (name, strides), tensor in zip(_STRIDES.items(), (q, d_out, k, v, out), strict=True):
        arguments[name] = tensor.data_ptr()
        arguments.update(zip(strides, byte_strides(tensor), strict=True))
    parameters = _parameters().pack(arguments)

    listing_blocks = -(-query_tiles // ROW_THREADS) - (-key_tiles // ROW_THREADS)
    kernels["rows"].launch(listing_blocks + row_tiles, parameters, early=False)
    if gradients.sinks is not None:
        kernels["sinks"].launch(problem.q_heads, parameters, early=False)
    if not has_keys:
        return
    maps = b"".join([tensor_map(x, _BOX, q.device.index) for x in (q, d_out, k, v)])
    blocks = describe(q.device).multiprocessors
    kernels["keys"].launch(
        min(key_tiles * problem.kv_heads, blocks), maps + parameters, early=False
    )
    if deterministic:
        kernels["queries"].launch(min(row_tiles, blocks), maps + parameters, early=False)
    else:
        kernels["finish"].launch(row_tiles, parameters, early=False)


def _tiles(tokens: torch.Tensor, batch: Batch) -> int:
    """As `first_tile` numbers them, in `tiles.cuh`."""
    if batch.cu_seqlens_q is None:
        return batch.requests * -(-tokens.shape[1] // HELD_ROWS)
    return batch.requests + tokens.shape[0] // HELD_ROWS


def _parameters() -> Layout:
    return layout("kernels/sm90/backward/params.cuh", "BackwardParams")


@lru_cache(maxsize=256)
def _load(
    problem: Problem, deterministic: bool, device: torch.device, thread: int
) -> tuple[dict[str, Kernel], dict[str, float]]:
    """The kernels, and the arguments that no call changes. Each thread has kernels of its own."""
    kernels = {
        name: Kernel(
            launch.source,
            ARCH,
            device.index,
            threads=launch.threads,
            shared_bytes=launch.shared_bytes,
            parameter_sizes=[4 * MAP_BYTES] * (name in ("keys", "queries")) + [_parameters().size],
        )
        for name, launch in tuning.launches(problem, deterministic).items()
    }
    left, right = problem.reach
    return kernels, {
        "q_heads": problem.q_heads,
        "kv_heads": problem.kv_heads,
        "group_size": problem.group_size,
        "window_left": left,
        "window_right": right,
        "batch_invariant": problem.batch_invariant,
        "softcap": problem.softcap,
        "large_lse": LARGE_LSE,
        "logit_noise": logit_noise(problem.head_size),
    }
