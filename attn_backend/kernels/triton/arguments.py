"""Build the kernels' records from tensors."""

from __future__ import annotations

import torch

from attn_backend.kernels.triton.records import (
    Factor,
    Geometry,
    Lengths,
    Logits,
    Results,
    Sinks,
    Tokens,
)
from attn_backend.spec import Batch, Operands, Problem, Scoring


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


def per_row(tensor: torch.Tensor | None) -> Tokens:
    """Of a tensor in the LSE's layout."""
    outer, head, token = (0, 0, 0) if tensor is None else (0, *tensor.stride())[-3:]
    return Tokens(address(tensor), outer, token, head)


def sinks(scoring: Scoring) -> Sinks:
    given = {} if scoring.sinks is None else {scoring.sinks.dtype: scoring.sinks.data_ptr()}
    return Sinks(*(given.get(dtype, 0) for dtype in (torch.float32, torch.float16, torch.bfloat16)))


def results(operands: Operands, scoring: Scoring) -> Results:
    out, lse = tokens(operands.out), per_row(operands.lse)
    return Results(
        out, lse, per_head(scoring.v_descale), sinks(scoring), per_head(scoring.out_descale)
    )


def lengths(batch: Batch, key_room: int) -> Lengths:
    return Lengths(
        cu_seqlens_q=address(batch.cu_seqlens_q),
        cu_seqlens_k=address(batch.cu_seqlens_k),
        seqused_q=address(batch.seqused_q),
        seqused_k=address(batch.seqused_k),
        leftpad_k=address(batch.leftpad_k),
        requests=batch.requests,
        padded_queries=batch.padded_queries,
        key_room=key_room,
    )


def geometry(problem: Problem, key_alignment: int = 1) -> Geometry:
    return Geometry(problem.kv_heads, problem.group_size, *problem.reach, key_alignment)
