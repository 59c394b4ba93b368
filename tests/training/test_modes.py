"""Every way in, under PyTorch's modes and with empty dimensions: it works, or says why not."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from attn_backend import Batch, Limits, Plan, Problem, Scoring, attention, merge_states, write_cache
from attn_backend.integrations import flash_attn
from attn_backend.nn import AttentionConfig, AttentionLayer, NativeCore, SdpaCore
from attn_backend.spec import FP8
from tests.devices import on_both_devices
from tests.training.oracle import edges, ints

CONFIG = AttentionConfig(q_heads=2, kv_heads=2, head_size=64)


def starts(x):
    return torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def varlen(q, k, v):
    flat = (x.flatten(0, 1) for x in (q, k, v))
    out = flash_attn.flash_attn_varlen_func(*flat, starts(q), starts(k), q.shape[1], k.shape[1])
    return out.unflatten(0, q.shape[:2])


def paged(q, k, v):
    table = torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]
    return flash_attn.flash_attn_with_kvcache(q, k, v, block_table=table)


def appended(q, k, v):
    caches = (x.new_zeros((len(x), 16, *x.shape[2:])) for x in (k, v))
    return flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)


def written(q, k, v):
    caches = k.new_zeros((2, len(k), 16, *k.shape[2:]))
    slots = torch.arange(len(k) * 16, device=k.device).view(-1, 16)[:, : k.shape[1]]
    write_cache(k.flatten(0, 1), v.flatten(0, 1), *caches, slots.flatten())
    return attention(q, *caches[:, :, : k.shape[1]])


def merged(q, k, v):
    parts = [attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(5), slice(5, None))]
    return merge_states(*zip(*parts, strict=True))[0]


def planned(q, k, v):
    dtypes = dict.fromkeys(("q_dtype", "kv_dtype", "out_dtype"), q.dtype)
    problem = Problem(q_heads=2, kv_heads=2, head_size=64, value_size=64, **dtypes)
    plan, out = Plan(problem, Limits(requests=2, tokens=32), q.device), torch.empty_like(q)
    plan.update(Batch(requests=len(q), padded_queries=q.shape[1], padded_keys=k.shape[1]))
    plan.run(q, k, v, Scoring(softmax_scale=0.125), out=out)
    return out


DIFFERENTIABLE = [attention, flash_attn.flash_attn_func, varlen, merged]
TRACEABLE = [*DIFFERENTIABLE, flash_attn.flash_attn_with_kvcache, paged, appended, written]
WAYS = [*TRACEABLE, planned]


def ways(functions):
    return pytest.mark.parametrize("attend", functions, ids=lambda function: function.__name__)


def draw(batch=2, queries=16, keys=16, device="cpu", dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(batch, n, 2, 64).to(device, dtype) for n in (queries, keys, keys)]


def assert_close(out, expected):
    torch.testing.assert_close(out, expected, atol=0.02, rtol=0)


@ways(WAYS)
@pytest.mark.parametrize("which", range(3), ids="qkv")
def test_a_forward_mode_tangent_is_refused(attend, which):
    inputs = draw()
    with forward_ad.dual_level():
        assert_close(attend(*inputs), attention(*inputs))
        inputs[which] = forward_ad.make_dual(inputs[which], torch.ones_like(inputs[which]))
        with pytest.raises(ValueError, match="forward-mode tangent"):
            attend(*inputs)


def test_a_tangent_of_the_sinks_is_refused():
    with forward_ad.dual_level(), pytest.raises(ValueError, match="sinks has a forward-mode"):
        attention(*draw(), sinks=forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_a_tangent_of_the_outputs_gradient_is_refused():
    q, k, v = draw()
    out = attention(q.requires_grad_(), k, v)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="gradient has a forward-mode"):
        out.backward(forward_ad.make_dual(k, v))


def test_torch_func_passes_attention_that_it_does_not_differentiate():
    q, k, v = draw()
    gradient = torch.func.grad(lambda weight: (attention(q, k, v) * weight).sum())(q)
    assert torch.equal(gradient, attention(q, k, v))


@pytest.mark.filterwarnings("ignore")
def test_a_tracer_records_the_operator_or_is_refused():
    assert "attn_backend.attention" in make_fx(lambda *qkv: attention(*qkv))(*draw()).code
    with pytest.raises(ValueError, match=r"torch\.jit\.trace.*use torch\.export"):
        torch.jit.trace(lambda *qkv: attention(*qkv), draw())


@ways(WAYS)
def test_torch_func_is_refused_with_the_way_out(attend):
    q, k, v = draw()
    with pytest.raises(ValueError, match=r"vmap.*fold that dimension into the batch"):
        torch.vmap(attend)(q[None], k[None], v[None])
    with pytest.raises(ValueError, match=r"torch\.func.*torch\.autograd\.grad"):
        torch.func.grad(lambda q: attend(q, k, v).sum())(q)
    with pytest.raises(ValueError, match=r"forward-mode|torch\.func"):
        torch.func.jvp(lambda q: attend(q, k, v), (q,), (q,))


@on_both_devices
def test_a_merge_carries_tangents_and_mapped_dimensions(device):
    outs, lse = torch.randn(2, 3, 2, 64, device=device), torch.zeros(2, 3, device=device)

    def merge(first):
        return merge_states([first, outs[1]], [lse, lse])[0]

    assert_close(torch.vmap(merge)(outs), (outs + outs[1]) / 2)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(merge(forward_ad.make_dual(outs[0], outs[1]))).tangent
    assert_close(tangent, outs[1] / 2)


@ways(WAYS)
def test_meta_tensors_give_shapes(attend):
    q, k, v = draw(queries=3, device="meta")
    out = attend(q, k, v)
    assert (out.shape, out.dtype, out.is_meta) == (q.shape, q.dtype, True)


def test_one_meta_tensor_among_real_ones_is_refused_by_an_operator_too():
    q, k, v = draw()
    with pytest.raises(ValueError, match="sinks is on meta"):
        attention(q, k, v, sinks=torch.ones(2, device="meta", requires_grad=True))
    with pytest.raises(ValueError, match="slots is on meta"):
        make_fx(lambda x: write_cache(x, x, k, v, torch.arange(3, device="meta")))(q[0])


@ways(TRACEABLE)
def test_fake_tensors_give_shapes(attend):
    with FakeTensorMode():
        q, k, v = draw(queries=3)
        assert attend(q, k, v).shape == q.shape


def test_a_layer_built_on_meta_runs_there_and_is_reset_elsewhere():
    with torch.device("meta"):
        layer = AttentionLayer(24, NativeCore(AttentionConfig(**vars(CONFIG) | {"sinks": True})))
        layer(torch.empty(2, 5, 24)).sum().backward()
    assert layer.sinks.grad.shape == (2,)
    for parameter in layer.to_empty(device="cpu").parameters():
        parameter.detach().fill_(torch.nan)
    layer.reset_parameters()
    assert all(x.isfinite().all() for x in layer.parameters()) and not layer.sinks.any()


@on_both_devices
@ways(WAYS)
def test_the_default_device_does_not_matter(attend, device):
    inputs = draw(device=device)
    expected = attend(*inputs)
    with torch.device("meta"):
        assert torch.equal(attend(*inputs), expected)


@on_both_devices
@pytest.mark.parametrize("core", [NativeCore, SdpaCore])
def test_the_default_device_does_not_matter_to_training(core, device):
    qkv = [x.flatten(0, 1).requires_grad_() for x in draw(device=device)]
    attend = partial(core(CONFIG), *qkv, cu_seqlens=edges([20, 12], device))
    expected = torch.autograd.grad(attend().sum(), qkv)
    with torch.device("meta"):
        gradients = torch.autograd.grad(attend().sum(), qkv)
    assert_close(gradients, expected)


EMPTY = {"batch": {"batch": 0}, "queries": {"queries": 0}, "keys": {"keys": 0}}


@on_both_devices
@ways([attend for attend in WAYS if attend is not paged])
@pytest.mark.parametrize("empty", EMPTY)
def test_an_empty_dimension_gives_an_empty_or_zero_result(empty, attend, device):
    inputs = draw(**EMPTY[empty], device=device)
    learns = attend in DIFFERENTIABLE
    out = attend(*(x.requires_grad_(learns) for x in inputs))
    assert out.shape == inputs[0].shape and not out.any()
    if learns:
        assert not any(x.any() for x in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize("core", [NativeCore, SdpaCore])
@pytest.mark.parametrize("rows", [(0, 5), (2, 0), (0,)], ids=str)
def test_a_layer_takes_an_empty_batch(core, rows):
    layer, hidden = AttentionLayer(24, core(CONFIG)), torch.ones(*rows, 24)
    out = layer(hidden, cu_seqlens=ints([0]) if len(rows) == 1 else None)
    out.sum().backward()
    assert out.shape == hidden.shape and not layer.q_proj.weight.grad.any()


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


@ways([varlen, merged, paged, appended, written])
def test_it_compiles_as_one_graph(attend):
    assert torch.equal(compiled(attend)(*draw()), attend(*draw()))


def test_a_window_in_a_tensor_compiles_as_one_graph():
    attend = compiled(flash_attn.flash_attn_func)
    for window in ((3, 0), (5, 2)):
        out = attend(*draw(), window_size=torch.tensor(window))
        assert torch.equal(out, attention(*draw(), window_size=window))


BACKENDS = [
    ("cpu", "aot_eager"),
    pytest.param("cpu", "inductor", marks=pytest.mark.exhaustive),
    pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize("layout", ["rows", "paged"])
def test_compiled_decode_steps_append_to_the_callers_cache(layout, device, backend):
    table = ints([[1], [0]], device) if layout == "paged" else None
    angles = torch.rand(16, 8, device=device)
    options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "block_table": table}

    def step(cache, new, lengths):
        return flash_attn.flash_attn_with_kvcache(
            new[0], cache[0], cache[1], new[1], new[2], cache_seqlens=lengths, **options
        )

    fast, new = compiled(step, backend=backend), torch.stack(draw(2, 1, 1, device))
    ours, theirs = (torch.stack(draw(device=device)[1:]) for _ in range(2))
    for length in (3, 4):
        lengths = ints([length, 9], device)
        assert torch.equal(fast(ours, new, lengths), step(theirs, new, lengths))
        assert torch.equal(ours, theirs)


def test_a_compiled_step_takes_a_growing_int_and_refuses_before_it_writes():
    step, caches = compiled(flash_attn.flash_attn_with_kvcache), draw()[1:]
    q, k, v = draw(2, 1, 1)
    for length in range(12):  # More than the limit on recompiles.
        step(q, *caches, k, v, cache_seqlens=length)
    assert torch.equal(caches[0][:, :12], k.expand(-1, 12, -1, -1))
    before = [x.clone() for x in caches]
    with pytest.raises(ValueError, match="must leave room"):
        step(q, *caches, k, v, cache_seqlens=ints([13, 16]))
    assert all(map(torch.equal, caches, before))


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_a_compiled_write_fills_the_callers_cache(dtype, device, backend):
    key, value = draw(device=device)[0]
    slots = torch.arange(8, 24, device=device)
    descale = torch.full((2,), 0.5, device=device) if dtype == FP8 else None
    ours, theirs = (torch.zeros(2, 16, 2, 128, device=device).to(dtype) for _ in range(2))
    for write, cache in ((compiled(write_cache, backend=backend), ours), (write_cache, theirs)):
        write(key, value, cache[..., :64], cache[..., 64:], slots, k_descale=descale)
    assert theirs.float().any() and torch.equal(ours.float(), theirs.float())
