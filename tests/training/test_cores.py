"""The cores are interchangeable, alone and inside a layer."""

from dataclasses import replace

import pytest
import torch

from attn_backend import attention
from attn_backend.nn import AttentionLayer, FlashCore, NativeCore, SdpaCore
from tests.training import flash_stand_ins
from tests.training.cores import BASE, CASES, DOCUMENTS
from tests.training.oracle import assert_near, edges, ints


@pytest.mark.parametrize("name", CASES)
def test_the_native_core_agrees_in_output_and_gradients(name):
    CASES[name].check(NativeCore(CASES[name].config))


@pytest.mark.parametrize(
    "name", [name for name in CASES if not CASES[name].config.sinks and name != "softcap"]
)
def test_the_sdpa_core_agrees_with_the_reference(name):
    CASES[name].check(SdpaCore(CASES[name].config), by_reference=True)


_COMMON = [name for name in CASES if "-scale-" in name or "bidirectional" in name] + ["softcap"]
_OWN = {"fa2": ["alibi"], "fa3": [], "fa4": ["sinks"], "vllm-fa3": ["sinks"]}


@pytest.mark.parametrize("provider", _OWN)
def test_the_flash_core_passes_every_option_to_its_provider(monkeypatch, provider):
    flash_stand_ins.install(monkeypatch)
    for name in _COMMON + _OWN[provider]:
        core = FlashCore(CASES[name].config, provider=provider)
        CASES[name].check(core, gradients=provider != "vllm-fa3")


@pytest.mark.parametrize(
    ("installed", "major", "changes", "chosen"),
    [
        (flash_stand_ins.NAMES, 9, {}, "fa3"),
        (flash_stand_ins.NAMES, 8, {}, "fa2"),
        (flash_stand_ins.NAMES, 10, {}, "fa4"),
        (flash_stand_ins.NAMES, 9, {"sinks": True}, "fa4"),
        (flash_stand_ins.NAMES, 9, {"alibi": True}, "fa2"),
        (["vllm-fa3"], 9, {}, "vllm-fa3"),
    ],
)
def test_the_flash_core_takes_a_build_that_suits(monkeypatch, installed, major, changes, chosen):
    flash_stand_ins.install(monkeypatch, installed, major)
    assert FlashCore(replace(BASE, **changes)).provider == chosen


def test_a_provider_without_a_backward_pass_refuses_gradients(monkeypatch):
    flash_stand_ins.install(monkeypatch)
    with pytest.raises(ValueError, match="vllm-fa3 has no backward pass"):
        CASES["sinks"].check(FlashCore(CASES["sinks"].config, provider="vllm-fa3"))


@pytest.mark.parametrize(
    ("core", "changes", "message"),
    [
        (SdpaCore, {"sinks": True}, "cannot honour sinks"),
        (SdpaCore, {"softcap": 30.0}, "cannot honour softcap"),
        (NativeCore, {"head_size": 600}, "head_size is 600"),
        (FlashCore, {"sinks": True}, "not fa2: it has no sinks"),
        (FlashCore, {"value_size": 8}, "not fa2: it does not take heads of 16 with values of 8"),
        (FlashCore, {"head_size": 20}, "not fa2: it takes heads that are multiples of 8"),
        (
            lambda config: FlashCore(config, provider="fa3"),
            {},
            "flash_attn_interface does not load",
        ),
        (lambda config: FlashCore(config, provider="fa9"), {}, "choose from"),
    ],
)
def test_a_core_refuses_an_option_when_it_is_built(monkeypatch, core, changes, message):
    flash_stand_ins.install(monkeypatch, ["fa2"])
    config = replace(BASE, **changes)
    with pytest.raises(ValueError, match=message):
        core(config)


@pytest.mark.parametrize(
    "changes",
    [
        {"kv_heads": 5},
        {"head_size": 0},
        {"value_size": 0},
        {"softmax_scale": 0.0},
        {"softmax_scale": torch.ones(1)},
        {"window_size_left": -2},
        {"sinks": torch.zeros(12)},
    ],
    ids=str,
)
def test_a_config_names_its_bad_field(changes):
    with pytest.raises((TypeError, ValueError), match=next(iter(changes))):
        replace(BASE, **changes)


@pytest.mark.parametrize("core", [NativeCore, SdpaCore])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.ones(5, 6, 16)}, "q has shape"),
        ({"k": torch.ones(4, 2, 16)}, "k has shape"),
        ({"cu_seqlens": None}, "q has shape"),
        ({"cu_seqlens": ints([0, 3, 6])}, "cu_seqlens"),
        ({"sinks": torch.ones(12)}, "sinks must be given exactly when"),
        ({"alibi_slopes": torch.ones(12)}, "alibi_slopes must be given exactly when"),
    ],
)
def test_a_core_names_the_bad_argument(core, changes, message):
    q, (k, v) = torch.ones(5, 12, 16), torch.ones(2, 5, 2, 16)
    with pytest.raises(ValueError, match=message):
        core(BASE)(**{"q": q, "k": k, "v": v, "cu_seqlens": edges([5]), **changes})


def test_a_layer_keeps_its_weights_and_results_over_another_core():
    config = replace(BASE, softmax_scale=0.6, window_size_left=7, value_size=8)
    ours, sdpa = (AttentionLayer(24, core(config), bias=True) for core in (NativeCore, SdpaCore))
    sdpa.load_state_dict(ours.state_dict())
    hidden, cu_seqlens = torch.randn(sum(DOCUMENTS), 24), edges(DOCUMENTS)
    plain = ours(hidden, cu_seqlens=cu_seqlens)
    outs = [
        x(hidden, cu_seqlens=cu_seqlens, rotate=lambda q, k: (q, k.flip(-1))) for x in (ours, sdpa)
    ]
    assert not torch.allclose(outs[0], plain)
    assert_near(*outs, 1e-5, "out")
    for out in outs:
        out.square().mean().backward()
    for (name, mine), theirs in zip(ours.named_parameters(), sdpa.parameters(), strict=True):
        assert_near(mine.grad, theirs.grad, 1e-5, name)


def test_a_layer_with_sinks_trains_under_autocast_as_one_compiled_graph():
    torch.compiler.reset()
    layer, hidden = AttentionLayer(24, NativeCore(replace(BASE, sinks=True))), torch.randn(2, 9, 24)
    gradients = []
    for model in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu"):
            loss = model(hidden).float().square().sum()
        gradients += torch.autograd.grad(loss, layer.sinks)
    assert gradients[0].all()
    assert_near(*gradients, 1e-5, "the gradient of the sinks")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_invariant_trainer_has_the_bits_of_paged_decode(device):
    config = replace(BASE, q_heads=8, head_size=64, softmax_scale=0.2, sinks=True)
    torch.manual_seed(0)
    q, k, v = (torch.randn(30 + 144, n, 64).to(device, torch.bfloat16) for n in (8, 2, 2))
    sinks = torch.randn(8).to(device).requires_grad_()
    core = NativeCore(config, batch_invariant=True)
    trained = core(q, k, v, cu_seqlens=edges([30, 144], device), sinks=sinks)[30:]

    caches = [x[30:].unflatten(0, (9, 16)).flip(0) for x in (k, v)]
    served = [
        attention(
            q[30 + position][None],
            *caches,
            cu_seqlens_q=edges([1], device),
            block_table=ints([range(8, -1, -1)], device),
            seqused_k=ints([position + 1], device),
            softmax_scale=0.2,
            causal=True,
            sinks=sinks.detach(),
            batch_invariant=True,
        )
        for position in range(144)
    ]
    assert torch.equal(torch.cat(served), trained)
