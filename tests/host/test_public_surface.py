"""Programs are written against public_surface.txt. A release may add to it, and change nothing."""

import inspect
import re
from importlib import import_module
from pathlib import Path

MODULES = ("", ".nn", ".parallel", ".integrations.flash_attn", ".integrations.transformers")


def described(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return f"{name}{inspect.Signature(bare)}"


def surface():
    for module in (import_module(f"attn_backend{suffix}") for suffix in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield described(path, value)
            for method in ("forward", "reset_parameters", "update", "run", "saved_keys", "remove"):
                if hasattr(value, method):
                    yield described(f"{path}.{method}", getattr(value, method))


def test_the_public_signatures_are_the_recorded_ones():
    recorded = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert list(surface()) == recorded


def test_the_keys_of_additional_config_are_the_recorded_ones():
    package = Path(import_module("attn_backend").__file__).parent
    source = "".join(path.read_text("utf-8") for path in package.rglob("*.py"))
    for key in ("fp8_mla_queries", "overlap_rope", "share_prefixes", "yarn_factors"):
        assert re.search(rf'(switch\(config, |[A-Z] = )"{key}"', source), key
