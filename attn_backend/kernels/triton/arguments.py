"""Spell tensors out as the kernels' records."""

from __future__ import annotations

import torch

from attn_backend.kernels.triton.records import Factor, Logits, Results, Tokens
from attn_backend.spec import Operands, Scoring


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def tokens(tensor: torch.Tensor) -> Tokens:
    return Tokens(tensor.data_ptr(), *(0, *tensor.stride())[-4:-1])


def per_head(tensor: torch.Tensor | None) -> Factor:
    """Of one value, [heads] or [requests, heads]."""
    if tensor is None or tensor.numel() == 1:
        return Factor(address(tensor), 0, 0)
    return Factor(tensor.data_ptr(), *(0, *tensor.stride())[-2:])


def logits(scoring: Scoring, softcap: float) -> Logits:
    return Logits(
        softmax_scale=float(scoring.softmax_scale),
        softcap=float(softcap),
        request_scales=Factor(address(scoring.request_scales), 1, 0),
        q_descale=per_head(scoring.q_descale),
        k_descale=per_head(scoring.k_descale),
        alibi_slopes=per_head(scoring.alibi_slopes),
    )


def results(operands: Operands, scoring: Scoring) -> Results:
    lse, sinks = operands.lse, scoring.sinks
    outer, head, token = (0, 0, 0) if lse is None else (0, *lse.stride())[-3:]
    by_dtype = {} if sinks is None else {sinks.dtype: sinks.data_ptr()}
    return Results(
        out=tokens(operands.out),
        lse=Tokens(address(lse), outer, token, head),
        v_descale=per_head(scoring.v_descale),
        sinks_float32=by_dtype.get(torch.float32, 0),
        sinks_float16=by_dtype.get(torch.float16, 0),
        sinks_bfloat16=by_dtype.get(torch.bfloat16, 0),
    )
