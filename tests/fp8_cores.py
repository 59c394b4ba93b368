"""A model of Hopper's FP8 tensor cores, which the emulator lacks."""

import torch

_PRODUCTS = 32  # of one instruction


def fp8_core_products(q, k, bits=14):
    """q [..., rows, D] times k [..., keys, D], transposed, in float64.

    An instruction aligns its products and the running sum to the largest of them, and drops all
    but `bits` bits of each, and of the result.
    """

    def truncated(values, largest):
        step = torch.ldexp(torch.ones_like(largest), largest.frexp().exponent - bits)
        return (values / step).trunc() * step

    total = q.new_zeros((*q.shape[:-1], k.shape[-2], 1), dtype=torch.float64)
    for q_part, k_part in zip(*(x.double().split(_PRODUCTS, -1) for x in (q, k)), strict=True):
        terms = torch.cat([q_part[..., None, :] * k_part[..., None, :, :], total], -1)
        total = truncated(terms, terms.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True)
        total = truncated(total, total)
    return total[..., 0]
