"""Pages that a release has written stay readable. Never write the fixture anew.

It holds three `int_k8v4` pages of 16 tokens at each head size, as plain bytes, and four queries
with the float64 reference's output on them.
"""

from pathlib import Path

import pytest
import torch

from attn_backend import attention, new_cache
from tests.targets import TARGETS, interpreted, on

FIXTURE = Path(__file__).with_name("int_k8v4_pages.pt")


@on([*TARGETS, interpreted("sm_90", on_request=True)])
@pytest.mark.parametrize("head_size", [64, 128, 96])
def test_stored_pages_give_the_output_that_they_gave(target, head_size):
    if target.family == "hopper" and head_size == 96:
        pytest.skip("hopper passes this head on to ampere")
    stored = torch.load(FIXTURE, map_location=target.device, weights_only=True)[head_size]
    shape = {"pages": 3, "page_size": 16, "kv_heads": 2, "head_size": head_size}
    k, v = new_cache("int_k8v4", **shape, device=target.device)
    whole = torch.empty(0, dtype=torch.uint8, device=target.device).set_(k.untyped_storage())
    whole.copy_(stored["pages"])  # As a KV connector does, knowing nothing of the layout.
    out = attention(
        stored["q"],
        k,
        v,
        cu_seqlens_q=target.ints([0, 4]),
        seqused_k=target.ints([40]),
        block_table=target.ints([[2, 0, 1]]),
        causal=True,
        kv_format="int_k8v4",
        kernel=target.family,
    )
    torch.testing.assert_close(out.float(), stored["out"], atol=0.005, rtol=0)
