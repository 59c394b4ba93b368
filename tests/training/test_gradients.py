"""`attention` under autograd and torch.compile."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attn_backend import attention, merge_states
from attn_backend.kernels.pytorch import backward
from attn_backend.keywords import Keywords
from attn_backend.spec import FP8
from tests.training.oracle import CASES, assert_near, edges, ints


@pytest.mark.parametrize("name", CASES)
def test_gradients_of_output_and_lse_match_the_reference(name):
    CASES[name].check()


def test_gradients_match_in_batch_invariant_mode():
    CASES["window"].check(attend=partial(attention, batch_invariant=True))


@pytest.mark.parametrize("name", ["padded", "window", "softcap-alibi"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_forward_and_backward_compile_as_one_graph(name, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    CASES[name].check(attend=compiled)


def test_a_paged_call_compiles_without_gradients():
    torch.compiler.reset()
    q, (k, v) = torch.randn(3, 4, 8), torch.randn(2, 5, 16, 2, 8)
    batch = {"cu_seqlens_q": edges([1, 2]), "block_table": ints([[1, 2], [3, 0]])}
    call = partial(attention, q, k, v, seqused_k=ints([20, 9]), causal=True, **batch)
    assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(), call())


def test_the_operator_passes_torchs_checks_of_its_registration():
    q, k, v = (torch.randn(2, 5, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    keywords = Keywords(sinks=torch.randn(4, requires_grad=True), window_right=0)
    verdicts = torch.library.opcheck(torch.ops.attn_backend.attention, (q, k, v, *keywords))
    assert set(verdicts.values()) == {"SUCCESS"}


def test_a_broadcast_gradient_and_a_strided_q_are_read_rightly():
    q, k, v = torch.randn(3, 2, 9, 2, 16)
    strided = q.mT.contiguous().mT.requires_grad_()
    attention(strided, k, v).sum().backward()
    out = attention(q.requires_grad_(), k, v)
    out.backward(torch.ones_like(out))
    assert torch.equal(strided.grad, q.grad)


def test_merged_parts_have_the_gradients_of_the_whole():
    """The first rows see no key of the late part, and the very first no key at all."""
    leaves = [torch.randn(1, n, 2, 8, requires_grad=True) for n in (12, 10, 10)]
    q, k, v = leaves
    early = attention(q, k[:, :6], v[:, :6], window_size=(-1, 4), return_lse=True)
    late = attention(q, k[:, 6:], v[:, 6:], causal=True, return_lse=True)
    merged = merge_states(*zip(early, late, strict=True))
    whole = attention(q, k, v, causal=True, return_lse=True)
    seeds = [torch.randn_like(x) for x in whole]
    for got, wanted in zip(
        *(torch.autograd.grad(x, leaves, seeds) for x in (merged, whole)), strict=True
    ):
        assert_near(got, wanted, 1e-5, "a gradient")


class _LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_neither_what_is_saved_nor_the_backward_pass_holds_a_square_of_the_length(monkeypatch):
    length, saved, largest, add_group = 6144, [], _LargestTensor(), backward._add_group

    def watched(*arguments):
        with largest:
            add_group(*arguments)

    monkeypatch.setattr(backward, "_add_group", watched)
    q, k, v = (torch.randn(1, length, 1, 8, requires_grad=True) for _ in range(3))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        attention(q, k, v).sum().backward()
    assert sum(x.numel() for x in saved) == 4 * q.numel() + length
    assert 0 < largest.elements < length**2 / 8


def _learning(*shape):
    return torch.ones(shape, requires_grad=True)


_FP8 = torch.ones(1, 4, 2, 8).to(FP8)
_PAGED = {"cu_seqlens_q": edges([4]), "block_table": ints([[0]]), "seqused_k": ints([4])}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": _learning(4, 2, 8), **_PAGED}, ValueError, "q requires a gradient.*paged"),
        ({"k": _FP8, "v": _FP8}, ValueError, "q requires a gradient.*FP8"),
        ({"v_descale": torch.ones(2)}, ValueError, "q requires a gradient.*v_descale"),
        ({"softmax_scale": _learning(1)}, ValueError, "softmax_scale requires a gradient"),
        ({"alibi_slopes": _learning(2)}, ValueError, "alibi_slopes requires a gradient"),
        ({"out": torch.ones(1, 4, 2, 8)}, ValueError, "out works neither"),
        ({"sinks": [0.0, 0.0]}, TypeError, "sinks must be a tensor"),
        ({"softcap": None}, TypeError, "softcap must be a float"),
        ({"max_seqlen_k": 4.5}, TypeError, "max_seqlen_k must be an int"),
        ({"softmax_scale": -1.0}, ValueError, "softmax_scale must be positive"),
    ],
)
def test_a_call_that_needs_a_gradient_names_what_stands_in_its_way(changes, error, message):
    arguments = {
        "q": _learning(1, 4, 2, 8),
        "k": torch.ones(1, 4, 2, 8),
        "v": torch.ones(1, 4, 2, 8),
    }
    with pytest.raises(error, match=message):
        attention(**{**arguments, **changes})


def test_a_second_derivative_is_refused():
    q = _learning(1, 4, 2, 8)
    (gradient,) = torch.autograd.grad(attention(q, q, q).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()
