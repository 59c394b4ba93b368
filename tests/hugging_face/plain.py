"""Plain attention under a dense mask, which every layout is held to."""

import pytest
import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def plain_attention(q, k, v, sinks, mask, scale, softcap):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    logits = softcap * (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale / softcap).tanh()
    logits = logits.masked_fill(~mask[:, None], -torch.inf)
    sink_column = sinks[:, None, None].expand(*logits.shape[:-1], 1)
    weights = torch.cat([logits, sink_column], dim=-1).softmax(-1)[..., :-1]
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def assert_attends_under(layout, mask, label):
    """The output and all four gradients. A GPU computes in float16, to reach its tuned kernels."""
    batch, queries, keys = mask.shape
    dtype, tolerance = (torch.float16, 2e-2) if mask.is_cuda else (torch.float32, 1e-4)
    torch.manual_seed(0)
    q, d_out = torch.randn(2, batch, queries, 4, 64).to(mask.device, dtype)
    k, v = torch.randn(2, batch, keys, 2, 64).to(mask.device, dtype)
    ours = [x.clone().requires_grad_() for x in (q, k, v, torch.randn(4).to(mask.device))]
    exact = [x.detach().double().requires_grad_() for x in ours]

    out = layout.attend(*ours[:3], sinks=ours[3], softmax_scale=0.2, softcap=5.0)
    expected = plain_attention(*exact, mask, scale=0.2, softcap=5.0)
    torch.testing.assert_close(
        [x.double() for x in (out, *torch.autograd.grad(out, ours, d_out))],
        [expected, *torch.autograd.grad(expected, exact, d_out.double())],
        rtol=tolerance,
        atol=tolerance,
        msg=lambda text: f"{label}: {text}",
    )
