"""The parts of YaRN for one request that need no engine."""

import math

import pytest
import torch

from attn_backend.serving.rope_tables import TableRows, joined_table
from attn_backend.serving.scale_factor import salted
from attn_backend.serving.yarn import Yarn, is_configured, temperature

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("native_length", "base_length", "theta", "head_size"),
    [
        pytest.param(40960, 32768, 1e6, 128, id="qwen3"),
        pytest.param(8192, None, 5e5, 128, id="llama-3"),
        pytest.param(2048, None, 1e4, 64, id="tinyllama"),
    ],
)
def test_a_tokens_row_and_temperature_make_transformers_yarn(
    native_length, base_length, theta, head_size
):
    transformers = pytest.importorskip("transformers")
    options = {"yarn_factors": [4, 1.5], "yarn_base_length": base_length}
    yarn = Yarn.from_options(options, native_length)
    table = joined_table(yarn, theta, head_size, torch.float32, CPU)
    factors = [4, 1, 1.5]
    positions = torch.tensor([[1, 1000, yarn.lengths[factor] - 1] for factor in factors])
    starts = torch.tensor([0, 3, 6, 9], dtype=torch.int32)
    rows = TableRows(yarn, 16, CPU).update(positions.flatten(), factors, starts).view(3, 3)
    for factor, own_positions, own_rows in zip(factors, positions, rows, strict=True):
        rope = {"rope_type": "default", "rope_theta": theta}
        if factor > 1:
            rope |= {"rope_type": "yarn", "factor": float(factor)}
            rope["original_max_position_embeddings"] = base_length or native_length
        config = transformers.LlamaConfig(
            head_dim=head_size, max_position_embeddings=yarn.lengths[factor], rope_parameters=rope
        )
        module = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
        cos, sin = (half[0, :, : head_size // 2] for half in module(table, own_positions[None]))
        errors = table[own_rows] * math.sqrt(temperature(factor)) - torch.cat((cos, sin), dim=-1)
        # A frequency's last bit, times the position.
        assert (errors.abs().amax(dim=-1) <= 1e-6 + own_positions * 2**-24).all()


@pytest.mark.parametrize("options", [{"yarn_factors": [2]}, {"yarn_factors": [2, 3]}])
def test_padding_lands_within_the_table_even_if_no_factor_reaches_the_native_length(options):
    yarn = Yarn.from_options(options | {"yarn_base_length": 10}, 100)
    table = joined_table(yarn, 1e4, 8, torch.float32, CPU)
    positions, starts = torch.tensor([0, 99]), torch.tensor([0, 1, 1], dtype=torch.int32)
    for factor in yarn.lengths:
        assert TableRows(yarn, 2, CPU).update(positions, [factor], starts).max() < len(table)


@pytest.mark.parametrize(
    "options",
    [
        *({"yarn_factors": bad} for bad in (4, "4", ["4"], [1], [0.5, 2], [True, 2], [math.inf])),
        {"yarn_factors": [math.nan, 2]},
        {"yarn_base_length": 64},
        *({"yarn_factors": [2], "yarn_base_length": bad} for bad in (0, -1, 6.5, "64", True)),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    assert is_configured(options)
    name = "yarn_base_length" if len(options) == 2 else "yarn_factors"
    with pytest.raises(ValueError, match=f"{name} must be"):
        Yarn.from_options(options, 64)


def test_a_lower_length_limit_holds_for_every_factor():
    yarn = Yarn.from_options({"yarn_factors": [2, 4]}, 64).within(100)
    assert [yarn.choose("auto", prompt, 1) for prompt in (63, 64, 99)] == [1, 2, 2]
    with pytest.raises(ValueError, match=r"4 \(up to 100 tokens\)"):
        yarn.choose(4.0, 100, 1)


def test_salts_differ_unless_rope_scale_and_the_callers_salt_are_all_equal():
    yarns = [Yarn.from_options({"yarn_factors": [2, 4]}, length) for length in (64, 640)]
    ropes = {yarn.label(factor) for yarn in yarns for factor in yarn.lengths}
    assert len(ropes) == 5
    kinds = [(scale, rope) for scale in (1.0, temperature(2)) for rope in ropes]
    salts = {None, "0", *(salted(None, *kind) for kind in kinds)}  # A caller may send any.
    keys = [salted(salt, *kind) for salt in salts for kind in kinds]
    assert len(set(keys)) == len(keys)
