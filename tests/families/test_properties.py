"""Changes that must not matter, on problems that Hypothesis draws and shrinks."""

from dataclasses import replace
from typing import get_args

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from attn_backend.spec import FP8
from attn_backend.verify.case import Case, Layout, Logits, Strides
from tests.targets import EMULATED, TORCH, TRITON, TUNED, assert_right, assert_same_bits, on

pytestmark = [on([TORCH, *TUNED, TRITON, *EMULATED]), pytest.mark.timeout(600, method="thread")]


def cases(target, **fixed):
    """Few of the choices cost a compile."""
    queries = st.integers(0, 3) | st.integers(0, 300 if target.on_gpu else 70)
    keys = st.integers(0, 70) | st.integers(0, 5000 if target.on_gpu else 400)
    reach = st.just(-1) | st.integers(0, 400)
    drawn = {
        "lengths": st.lists(st.tuples(queries, keys), min_size=1, max_size=6).map(tuple),
        "layout": st.sampled_from(get_args(Layout)),
        "strides": st.sampled_from(get_args(Strides)),
        "logits": st.sampled_from(get_args(Logits)),
        "page_size": st.sampled_from((16, 48, 128)),
        "kv_heads": st.integers(1, 3),
        "group_size": st.integers(1, 8),
        "q_dtype": st.sampled_from((torch.bfloat16, FP8)),
        "window": st.tuples(reach, reach),
        "sinks": st.sampled_from((None, torch.float32)),
        "scale": st.sampled_from((None, "request")),
        "seed": st.integers(0, 999),
    }
    drawn |= dict.fromkeys(("causal", "ragged", "bounded"), st.booleans())
    return st.builds(Case, **drawn | {name: st.just(value) for name, value in fixed.items()})


def for_all(target, *strategies, share=1):
    """Runs the function at once, on the same examples every time. `share` divides their number."""
    limits = settings(
        max_examples=(150 if target.on_gpu else 15) // share,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda function: limits(given(*strategies)(function))()


def test_any_number_of_splits_matches_the_reference_twice(target):
    @for_all(target, cases(target), st.integers(0, 40))
    def _(case, splits):
        target.check(replace(case, num_splits=splits))


@pytest.mark.parametrize("logits", ["sharp", "large", "huge"])
def test_large_logits_match_the_reference(target, logits):
    @for_all(target, cases(target, logits=logits), st.integers(0, 8), share=5)
    def _(case, splits):
        target.check(replace(case, num_splits=splits))


def test_any_tree_of_prefixes_matches_the_reference(target):
    """Each request takes the first pages of an earlier one, which may have taken them itself."""
    pages, most = (400, 80) if target.on_gpu else (24, 20)
    branch = st.tuples(st.integers(0, most), st.integers(0, pages) | st.just(pages))
    request = st.tuples(st.sampled_from((1, 1, 1, 2, 0, 40)), st.integers(0, 200), branch)
    fixed = {"layout": "paged", "page_size": 16, "window": (-1, -1)}

    @for_all(target, cases(target, **fixed), st.lists(request, min_size=8, max_size=most), share=5)
    def _(case, requests):
        lengths = tuple((queries, 16 * pages + own) for queries, own, _ in requests)
        shared = [(i, other % i, taken) for i, (*_, (other, taken)) in enumerate(requests) if i]
        target.check(replace(case, lengths=lengths, shared=tuple(shared)))


def test_what_unused_slots_hold_changes_no_bit(target):
    @for_all(target, cases(target, bounded=True))
    def _(case):
        poisoned, clean = (target.build(replace(case, poison=x)) for x in (torch.nan, 0.0))
        rows = sum(clean.rows)
        outs = [x.attend(target.family)[0].flatten(0, -3)[:rows] for x in (poisoned, clean)]
        assert_same_bits(*outs, "NaN in place of zeros")


def test_shuffling_pages_changes_no_bit(target):
    @for_all(target, cases(target, layout="paged", poison=0.0), st.randoms())
    def _(case, random):
        inputs = target.build(case)
        expected, _ = inputs.attend(target.family)
        tensors, pages = inputs.tensors, len(inputs.tensors["k"])
        order = target.ints(random.sample(range(pages), pages))
        for name in "kv":
            tensors[name] = _bytes(tensors[name])[order].view(tensors[name].dtype)
        tensors["block_table"] = order.argsort().int()[tensors["block_table"]]
        assert_same_bits(inputs.attend(target.family)[0], expected, "shuffled pages")


def test_reordering_requests_changes_nothing_beyond_rounding(target):
    @for_all(target, cases(target, layout="padded"))
    def _(case):
        inputs = target.build(case)
        backwards = {
            name: _bytes(value).flip(0).view(value.dtype)
            for name, value in inputs.tensors.items()
            if isinstance(value, torch.Tensor) and name != "sinks"
        }
        out, lse = replace(inputs, tensors=inputs.tensors | backwards).attend(target.family)
        assert_right(inputs, out.flip(0), lse.flip(0))


def _bytes(tensor):
    """PyTorch cannot index FP8 on every device."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor
