"""Hold a kernel's answer to the float64 reference."""

from __future__ import annotations

from itertools import accumulate

import torch

from attn_backend import reference
from attn_backend.spec import FP8S
from attn_backend.verify.inputs import Inputs
from attn_backend.verify.yardsticks import logit_allowance, with_rounded_weights

_TIMES_PLAIN = 2
"""The error over a batch may be this many times plain PyTorch attention's."""
_ROW_SCATTER = 3
"""One row of one head is a small sample, so it gets this many times that limit."""
_FLOAT32_ERROR = 2e-6
_SMALLEST_NORM = 0.01
"""Errors are relative to a row's norm, but not to one so small that float16 loses bits."""
_LARGE_LOGITS = ("sharp", "large", "huge")


def faults(
    inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None, kernel: str | None = None
) -> list[str]:
    """What is wrong with `out` and `lse`, one line for each kind of fault; empty if nothing.

    `kernel` names the family that gave them, if that is known.
    """
    q_dtype = inputs.case.q_dtype
    precision = torch.bfloat16 if q_dtype in FP8S else q_dtype
    exact, exact_lse = reference.attention(**inputs.tensors)
    if q_dtype in FP8S or inputs.case.logits in _LARGE_LOGITS or inputs.case.kv_format:
        # Plain attention would round these logits to 16 bits, and so excuse almost any error.
        plain = with_rounded_weights(inputs, precision)
        allowed, allowed_lse = logit_allowance(inputs, kernel)
    else:
        plain, _ = reference.attention(**inputs.tensors, precision=precision)
        allowed, allowed_lse = torch.zeros_like(exact), torch.zeros_like(exact_lse)
    owned = sum(inputs.rows)
    out, plain = out.flatten(0, -3), plain.to(out.dtype)
    by_row = (x.flatten(0, -3)[:owned] for x in (out, exact, plain, allowed))

    found = _output_faults(inputs, precision, *by_row)
    if lse is not None:
        lse, exact_lse, allowed_lse = (
            x.mT.flatten(0, -2)[:owned].double() for x in (lse, exact_lse, allowed_lse)
        )
        absolute, relative = (1e-5, 1e-5) if q_dtype == torch.float32 else (4e-3, 1e-3)
        near = lse.isclose(exact_lse, rtol=relative, atol=absolute)
        wrong = ~(near | ((lse - exact_lse).abs() <= absolute + allowed_lse))
        found += _locate("LSE", inputs, wrong, lse[..., None], exact_lse[..., None])
    spare = out[owned:]
    if not spare.isclose(torch.full_like(spare, inputs.case.poison), equal_nan=True).all():
        found.append(f"output rows from {owned} on belong to no request, but were written")
    return found


def _output_faults(
    inputs: Inputs,
    precision: torch.dtype,
    out: torch.Tensor,
    exact: torch.Tensor,
    plain: torch.Tensor,
    allowed: torch.Tensor,
) -> list[str]:
    """Tensors are [rows, heads, columns]. Only the error beyond `allowed` counts."""
    norm = exact.norm(dim=-1)
    error, plain_error, allowance = (
        x.norm(dim=-1) / norm.clamp(min=_SMALLEST_NORM)
        for x in (out.double() - exact, plain.double() - exact, allowed)
    )
    error = (error - allowance).clamp(min=0)
    live = norm > 0

    def typical(errors: torch.Tensor) -> float:
        return float(errors[live].square().mean().sqrt()) if live.any() else 0.0

    one_rounding = max(torch.finfo(out.dtype).eps, torch.finfo(precision).eps) / 2
    limit = max(_TIMES_PLAIN * typical(plain_error), one_rounding, _FLOAT32_ERROR)
    row_limit = _ROW_SCATTER * (_TIMES_PLAIN * plain_error).clamp(min=limit) * live
    if found := _locate("output", inputs, ~(error <= row_limit), out, exact):
        return found
    if not typical(error) <= limit:
        return [
            f"relative error {typical(error):.3g} is over the limit of {limit:.3g} "
            f"(plain attention: {typical(plain_error):.3g}), though no row stands out"
        ]
    return []


def _locate(
    what: str, inputs: Inputs, wrong: torch.Tensor, actual: torch.Tensor, exact: torch.Tensor
) -> list[str]:
    """Say where `wrong` [rows, heads] is set, and show the first such place."""
    if not wrong.any():
        return []
    wrong = wrong.cpu()
    places = []
    for request, end in enumerate(accumulate(inputs.rows)):
        own = wrong[end - inputs.rows[request] : end]
        if own.any():
            queries, keys = inputs.case.lengths[request]
            places.append(
                f"request {request} ({queries}q {keys}k) rows {_runs(own.any(1))} "
                f"heads {_runs(own.any(0))}"
            )
    row, head = wrong.nonzero()[0].tolist()
    got, wanted = actual[row, head].double(), exact[row, head]
    difference = (got - wanted).abs().nan_to_num(torch.inf)
    column = int(difference.argmax())
    columns = f", worst columns {_runs(difference >= difference[column] / 20)}" * (len(got) > 1)
    return [
        f"{what} wrong in {int(wrong.sum())} of {wrong.numel()} row-heads "
        f"({int(actual.isnan().any(-1).sum())} NaN), {len(places)} of {len(inputs.rows)} requests: "
        f"{'; '.join(places[:3])}. First: {got[column]:.5g} for {wanted[column]:.5g}{columns}"
    ]


def _runs(mask: torch.Tensor) -> str:
    """The set indices of a 1-D mask, as in "0-3,8"."""
    edge = mask.new_zeros(1, dtype=torch.int32)
    bounds = mask.int().diff(prepend=edge, append=edge).nonzero().view(-1, 2).tolist()
    runs = [str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in bounds]
    return ",".join(runs[:4] + ["..."] * (len(runs) > 4))
