"""Programs are written against public_surface.txt. A release may add to it, and change nothing."""

import ast
import inspect
import tomllib
from importlib import import_module
from pathlib import Path

from attn_backend import cli, kv
from attn_backend.integrations import vllm
from attn_backend.kernels.selection import FAMILIES
from attn_backend.serving import scale_factor, yarn
from tests.host.test_environment import variables_read

MODULES = ("", ".nn", ".parallel", ".integrations.flash_attn", ".integrations.transformers")


def described(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return f"{name}{inspect.Signature(bare)}"


def signatures():
    for module in (import_module(f"attn_backend{suffix}") for suffix in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield described(path, value)
            for method in ("forward", "reset_parameters", "update", "run", "saved_keys", "remove"):
                if hasattr(value, method):
                    yield described(f"{path}.{method}", getattr(value, method))


def commands():
    actions = cli._parser()._actions
    yield " ".join(["attn-backend", *_arguments(actions[:-1])])
    for name, parser in actions[-1].choices.items():
        yield " ".join(["attn-backend", name, *_arguments(parser._actions)])


def _arguments(actions):
    return [
        "/".join(each.option_strings) or each.metavar for each in actions if each.dest != "help"
    ]


def switches():
    """The keys of `--additional-config` that any call of the plugin's `switch` reads."""
    paths = Path(vllm.__file__).parent.rglob("*.py")
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    constants, keys = {}, []
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(str(value))):
                constants[name] = value
            case ast.Call(ast.Name("switch") | ast.Attribute(_, "switch"), [_, key, _]):
                keys.append(key)
    for key in keys:
        name = ast.unparse(key).rpartition(".")[2]
        yield key.value if isinstance(key, ast.Constant) else constants[name]


def names():
    """What users type outside Python's signatures, one to a line."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    kinds = {
        "command": commands(),
        "environment": (name for name in variables_read() if name.startswith("ATTN_BACKEND_")),
        "entry point": (
            f"{group} {name} = {target}"
            for group, entries in groups.items()
            for name, target in entries.items()
        ),
        "extra": project["optional-dependencies"].keys() - {"dev"},
        "family": FAMILIES,
        "kv_format": [*kv.KV_FORMATS, kv.DS_MLA],
        "--attention-backend": [vllm.NAME],
        "--kv-cache-dtype": [vllm.OWN_CACHE],
        "--additional-config": [*switches(), yarn.FACTORS_KEY, yarn.BASE_LENGTH_KEY],
        "request": [scale_factor.KEY, yarn.KEY],
    }
    for kind, found in kinds.items():
        yield from (f"{kind}: {name}" for name in sorted(set(found)))


def test_the_public_signatures_and_names_are_the_recorded_ones():
    recorded = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert [*signatures(), *names()] == recorded
