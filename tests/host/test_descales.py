"""With `ATTN_BACKEND_DEBUG=1`, a GPU's descales are read and checked."""

import pytest
import torch

from attn_backend import attention, write_cache
from attn_backend.kernels.debug import DEBUG_VARIABLE
from attn_backend.spec import FP8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k_descale", "v_descale"])
def test_a_negative_descale_is_refused_before_a_write(monkeypatch, name):
    monkeypatch.setenv(DEBUG_VARIABLE, "1")
    q = torch.ones(1, 16, 2, 64, dtype=torch.bfloat16, device="cuda")
    caches, out = torch.zeros(2, *q.shape, device="cuda").to(FP8), torch.ones_like(q)
    bad = {name: torch.tensor(-1.0, device="cuda")}
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        attention(q, *caches, out=out, **bad)
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        write_cache(q[0], q[0], *caches, torch.arange(16, device="cuda"), **bad)
    assert out.all() and not caches.float().any()
