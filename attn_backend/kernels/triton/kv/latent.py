"""Rows of `fp8_ds_mla`: 512 e4m3 codes, a float32 scale for each 128 of them, and 64 bfloat16."""

from dataclasses import dataclass

import triton
import triton.language as tl

from attn_backend.kernels.triton.device.memory import load_rows, store_rows
from attn_backend.kernels.triton.kv import fp8
from attn_backend.kernels.triton.kv.policies import Format
from attn_backend.kv import (
    DS_MLA_BYTES,
    FP8_E4M3,
    GROUP_COLUMNS,
    LATENT_COLUMNS,
    ROPE_COLUMNS,
    SMALLEST_GROUP_SCALE,
    CacheFormat,
)
from attn_backend.spec import Card

_LATENT = tl.constexpr(LATENT_COLUMNS)
_GROUP = tl.constexpr(GROUP_COLUMNS)
_ROPE_BYTE = tl.constexpr(DS_MLA_BYTES - 2 * ROPE_COLUMNS)
_SMALLEST_SCALE = tl.constexpr(SMALLEST_GROUP_SCALE)


@dataclass(frozen=True, kw_only=True)
class _Latent(Format):
    codes: Format


def policy(cache_format: CacheFormat, card: Card | None) -> Format:
    return _Latent(element="u8", load=_load, store=_store, codes=fp8.policy(FP8_E4M3, card))


@triton.jit
def _load(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    size: tl.constexpr,
    latent: tl.constexpr,
) -> tl.tensor:
    """The columns are all codes or all bfloat16."""
    if first < _LATENT:
        run: tl.constexpr = min(count, _GROUP)
        e4m3: tl.constexpr = latent.codes  # Triton 3.6 passes on no attribute of a constant.
        codes = load_rows(rows, live, first + tl.arange(0, count), _LATENT)
        groups = tl.reshape(fp8.dequantise(codes, e4m3), [rows.shape[0], count // run, run])
        own = first // _GROUP + tl.arange(0, count // run)
        scales = load_rows(_scales(rows), live, own, _LATENT // _GROUP)
        values = tl.reshape(groups.to(tl.float32) * scales[:, :, None], codes.shape)
    else:
        columns = first - _LATENT + tl.arange(0, count)
        values = load_rows(_rope(rows), live, columns, size - _LATENT).to(tl.float32)
    return values


@triton.jit
def _store(
    rows: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    descale: tl.tensor,
    size: tl.constexpr,
    latent: tl.constexpr,
) -> None:
    """A key's row holds its value too. Scales are powers of two, as vLLM's are."""
    if size > _LATENT:
        e4m3: tl.constexpr = latent.codes
        halves = tl.permute(tl.reshape(values, [values.shape[0], 2, _LATENT]), 0, 2, 1)
        compressed, rope = tl.split(halves)
        groups = tl.reshape(compressed.to(tl.float32), [values.shape[0], _LATENT // _GROUP, _GROUP])
        least = tl.maximum(tl.max(tl.abs(groups), 2) * (1 / e4m3.largest), _SMALLEST_SCALE)
        bits = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scales = bits.to(tl.float32, bitcast=True)
        codes = fp8.quantise(tl.div_rn(groups, scales[:, :, None]), e4m3)
        store_rows(rows, live, tl.reshape(codes, compressed.shape), _LATENT)
        store_rows(_scales(rows), live, scales, _LATENT // _GROUP)
        store_rows(_rope(rows), live, rope.to(tl.float32), size - _LATENT)


@triton.jit
def _scales(rows: tl.tensor) -> tl.tensor:
    return (rows + _LATENT).to(tl.pointer_type(tl.float32))


@triton.jit
def _rope(rows: tl.tensor) -> tl.tensor:
    return (rows + _ROPE_BYTE).to(tl.pointer_type(tl.bfloat16))
