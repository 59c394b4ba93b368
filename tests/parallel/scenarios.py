"""What every rank of a group runs. A scenario asserts only after its last transfer."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

from attn_backend.nn import AttentionLayer, FlashCore, NativeCore, SdpaCore
from attn_backend.parallel import RingCore, UlyssesCore, gather, shard
from attn_backend.parallel.transport import Transport
from tests.training import flash_stand_ins
from tests.training.cores import BASE, CASES, DOCUMENTS, case
from tests.training.oracle import assert_near, edges


class _Replicated(torch.autograd.Function):
    """A tensor that every rank holds: its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx, tensor, group):
        ctx.group = group
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.to("cpu", torch.float32, copy=True).contiguous()
        dist.all_reduce(total, group=ctx.group)
        return total.to(gradient), None


def agrees(method, local, problem, device="cpu", gradients=True, group=None):
    core = method(problem.config, local, group=group)

    def attend(q, k, v, cu_seqlens, alibi_slopes, sinks=None):
        layout = {"cu_seqlens": cu_seqlens, "group": group}
        q, k, v = (shard(_Replicated.apply(x, group), **layout) for x in (q, k, v))
        sinks = None if sinks is None else _Replicated.apply(sinks, group)
        out = core(q, k, v, cu_seqlens=cu_seqlens, sinks=sinks, alibi_slopes=alibi_slopes)
        return gather(out, **layout)

    problem.check(attend, device, gradients)


def agrees_over_flash(method, provider):
    with pytest.MonkeyPatch.context() as monkeypatch:
        flash_stand_ins.install(monkeypatch, [provider])
        agrees(method, FlashCore, CASES["packed-custom-scale-window"])


def agrees_in_a_subgroup(method):
    members = list(range(1, dist.get_world_size()))
    group = dist.new_group(members)
    if dist.get_rank() in members:
        agrees(method, NativeCore, CASES["sinks"], group=group)
    else:
        with pytest.raises(ValueError, match="does not include this process"):
            method(BASE, group=group)


def a_layer_trains_as_on_one_rank(method):
    torch.manual_seed(0)
    config, cu_seqlens = replace(BASE, sinks=True, window_size_left=9), edges(DOCUMENTS)
    whole, hidden = AttentionLayer(24, NativeCore(config)), torch.randn(sum(DOCUMENTS), 24)
    sharded = deepcopy(AttentionLayer(24, method(config)))
    sharded.load_state_dict(whole.state_dict())
    with torch.inference_mode():  # What this caches must serve training too.
        sharded(shard(hidden[:7], cu_seqlens=edges([7])), cu_seqlens=edges([7]))
    for rows, lengths in ((hidden, cu_seqlens), (hidden[:7], edges([7]))):
        whole(rows, cu_seqlens=lengths).square().sum().backward()
        sharded(shard(rows, cu_seqlens=lengths), cu_seqlens=lengths).square().sum().backward()
    for parameter in sharded.parameters():
        dist.all_reduce(parameter.grad)
    for (name, mine), exact in zip(sharded.named_parameters(), whole.parameters(), strict=True):
        assert_near(mine.grad, exact.grad, 2e-5, name)


def a_layer_trains_under_autocast(method):
    torch.manual_seed(0)
    config, hidden = replace(BASE, sinks=True), torch.randn(2, 21, 24)
    whole, sharded = (AttentionLayer(24, core(config)) for core in (NativeCore, method))
    sharded.load_state_dict(whole.state_dict())
    with torch.autocast("cpu"):
        for layer, rows in ((whole, hidden), (sharded, shard(hidden))):
            out = layer(rows, rotate=lambda q, k: (q.float(), k.float()))
            out.float().square().sum().backward()
    for parameter in sharded.parameters():
        dist.all_reduce(parameter.grad)
    assert out.dtype == torch.bfloat16
    for (name, mine), exact in zip(sharded.named_parameters(), whole.parameters(), strict=True):
        assert_near(mine.grad, exact.grad, 0.03, name)


def the_default_device_does_not_matter(method):
    qkv = [shard(torch.randn(2, 19, heads, 16)).requires_grad_() for heads in (12, 2, 2)]
    with torch.device("meta"):  # First, since the layout's tables are cached.
        ours = torch.autograd.grad(gather(method(BASE)(*qkv)).sum(), qkv)
    torch.testing.assert_close(ours, torch.autograd.grad(gather(method(BASE)(*qkv)).sum(), qkv))


def an_empty_batch_gives_an_empty_result(method):
    for rows, cu_seqlens in (((0, 5), None), ((2, 0), None), ((0,), edges([]))):
        qkv = [shard(torch.ones(*rows, n, 16), cu_seqlens=cu_seqlens) for n in (12, 2, 2)]
        out = method(BASE)(*(x.requires_grad_() for x in qkv), cu_seqlens=cu_seqlens)
        gather(out, cu_seqlens=cu_seqlens).sum().backward()
        assert out.shape == qkv[0].grad.shape == qkv[0].shape
        assert gather(out, cu_seqlens=cu_seqlens).shape == (*rows, 12, 16)


def all_refuse_one_ranks_tangent(method):
    q, k, v = (shard(torch.ones(1, 16, heads, 16)) for heads in (12, 2, 2))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode tangent"):
        method(BASE)(forward_ad.make_dual(q, q.clone()) if dist.get_rank() else q, k, v)


def ddp_gives_the_mean_of_the_ranks_gradients(method):
    """docs/parallel.md's two recipes, on shards that differ in size."""
    torch.manual_seed(0)
    config, hidden, ranks = replace(BASE, sinks=True), torch.randn(1, 23, 24), dist.get_world_size()
    whole, sharded = (AttentionLayer(24, core(config)) for core in (NativeCore, method))
    sharded.load_state_dict(whole.state_dict())
    model, parameters = DistributedDataParallel(sharded), list(sharded.parameters())
    whole(hidden).square().sum(-1).mean().backward()
    gradients = []
    for loss in (lambda x: x.square().sum() / 23, lambda x: gather(x).square().sum(-1).mean()):
        model.zero_grad()
        (ranks * loss(model(shard(hidden)))).backward()
        gradients.append([parameter.grad.clone() for parameter in parameters])
    for averaged in gradients:
        for mine, (name, exact) in zip(averaged, whole.named_parameters(), strict=True):
            assert_near(mine, exact.grad, 2e-5, name)


def gather_undoes_shard():
    labels, cu_seqlens = torch.arange(150), edges(DOCUMENTS)
    packed = gather(shard(labels, cu_seqlens=cu_seqlens), cu_seqlens=cu_seqlens)
    padded = gather(shard(labels.view(6, 25)))
    assert torch.equal(packed, labels) and torch.equal(padded, labels.view(6, 25))


def ulysses_keeps_batch_invariant_bits():
    torch.manual_seed(0)
    config, cu_seqlens = replace(BASE, kv_heads=12), edges(DOCUMENTS)
    invariant, inputs = partial(NativeCore, batch_invariant=True), torch.randn(3, 150, 12, 16)
    shards = (shard(x, cu_seqlens=cu_seqlens) for x in inputs)
    out = gather(
        UlyssesCore(config, invariant)(*shards, cu_seqlens=cu_seqlens), cu_seqlens=cu_seqlens
    )
    assert torch.equal(out, invariant(config)(*inputs, cu_seqlens=cu_seqlens))


def the_ring_computes_while_the_next_keys_travel():
    events, swap = [], Transport.swap

    def logged_swap(*arguments):
        events.append("start")
        wait = swap(*arguments)
        return lambda: events.append("wait") or wait()

    class Logged(NativeCore):
        def attend_part(self, *arguments):
            if events[-1] != "compute":
                events.append("compute")
            return super().attend_part(*arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Transport, "swap", logged_swap)
        RingCore(BASE, Logged)(*(shard(torch.ones(1, 48, heads, 16)) for heads in (12, 2, 2)))
    assert events == ["start", "compute", "wait"] * (dist.get_world_size() - 1) + ["compute"]


def _call(
    method, lengths=(24, 24), cut=None, heads=12, dtype=torch.float32, learn=False, **changes
):
    cu_seqlens = edges(lengths)
    q, k, v = (
        shard(torch.ones(sum(lengths), n, 16, dtype=dtype), cu_seqlens=cu_seqlens)[:cut]
        for n in (heads, 2, 2)
    )
    method(replace(BASE, **changes))(q.requires_grad_(learn), k, v, cu_seqlens=cu_seqlens)


DISAGREEMENTS = {
    "documents": ({"lengths": (12, 36)}, "ranks disagree"),
    "dtype": ({"dtype": torch.bfloat16}, "ranks disagree(.|\n)*bfloat16"),
    "scale": ({"softmax_scale": 0.6}, "ranks disagree(.|\n)*softmax_scale=0.6"),
    "gradients": ({"learn": True}, "ranks disagree(.|\n)*gradients for .'q'."),
    "heads": ({"heads": 6}, "rank 1: bad input .q has shape"),
    "tokens": ({"cut": -1}, r"shard\(\) gives them"),
}


def all_raise_when_one_differs(method, changes, message):
    with pytest.raises(ValueError, match=message):
        _call(method, **(changes if dist.get_rank() == 1 else {}))


def gather_raises_on_unlike_shards():
    with pytest.raises(ValueError, match="ranks disagree"):
        gather(torch.ones(2, 3, 4 + dist.get_rank()))


def options_are_refused_when_built():
    for build, message in (
        (lambda: RingCore(BASE, SdpaCore), "merges by LSE"),
        (lambda: RingCore(replace(BASE, alibi=True)), "cannot honour alibi"),
        (lambda: RingCore(BASE, partial(NativeCore, batch_invariant=True)), "batch_invariant"),
        (lambda: UlyssesCore(replace(BASE, q_heads=5, kv_heads=5)), "cannot share 5 query heads"),
        (lambda: UlyssesCore(replace(BASE, sinks=True), SdpaCore), "cannot honour sinks"),
    ):
        with pytest.raises(ValueError, match=message):
            build()


METHODS = {"ring": RingCore, "ulysses": UlyssesCore}


def _on_the_cpu():
    for label, method in METHODS.items():
        for name, problem in CASES.items():
            if not (method is RingCore and problem.config.alibi):
                yield f"{label}-{name}", partial(agrees, method, NativeCore, problem)
        for provider in ("fa2", "fa4"):
            yield f"{label}-over-{provider}", partial(agrees_over_flash, method, provider)
        for name, how in DISAGREEMENTS.items():
            yield f"{label}-disagrees-on-{name}", partial(all_raise_when_one_differs, method, *how)
        for scenario in (
            agrees_in_a_subgroup,
            a_layer_trains_as_on_one_rank,
            a_layer_trains_under_autocast,
            the_default_device_does_not_matter,
            an_empty_batch_gives_an_empty_result,
            all_refuse_one_ranks_tangent,
            ddp_gives_the_mean_of_the_ranks_gradients,
        ):
            yield f"{label}-{scenario.__name__}", partial(scenario, method)
    for name in ("packed-custom-scale-window", "padded-default-scale-unbounded", "alibi"):
        yield f"ulysses-over-sdpa-{name}", partial(agrees, UlyssesCore, SdpaCore, CASES[name])
    for scenario in (
        gather_undoes_shard,
        gather_raises_on_unlike_shards,
        ulysses_keeps_batch_invariant_bits,
        the_ring_computes_while_the_next_keys_travel,
        options_are_refused_when_built,
    ):
        yield scenario.__name__, scenario


def _on_one_gpu():
    sizes = {"dtype": torch.bfloat16, "q_heads": 8, "head_size": 64}
    problems = {
        "packed": case((700, 3, 321), softmax_scale=0.2, window_size_left=200, sinks=True, **sizes),
        "padded": case((301, 301), True, **sizes),
    }
    for label, method in METHODS.items():
        for name, problem in problems.items():
            run = partial(agrees, method, problem=problem, device="cuda")
            yield f"{label}-{name}", partial(run, NativeCore)
            if find_spec("vllm"):
                fa3 = partial(FlashCore, provider="vllm-fa3")
                yield f"{label}-{name}-over-vllm-fa3", partial(run, fa3, gradients=False)


SCENARIOS = {"cpu": dict(_on_the_cpu()), "cuda": dict(_on_one_gpu())}
