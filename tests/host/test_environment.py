"""docs/api.md's table lists the environment variables that the package reads, and no others."""

import ast
import re
from pathlib import Path

import attn_backend

_READERS = ("os.environ.get", "os.environ.setdefault", "os.environ.pop", "os.getenv")


def variables_read():
    root = Path(attn_backend.__file__).parent
    nodes = [node for path in root.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    constants = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(str(value))):
                constants[name] = value
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name("envs"), name):  # vLLM's view of the environment.
                yield name
                continue
            case ast.Call(reader, [key, *_]) if ast.unparse(reader) in _READERS:
                pass
            case ast.Subscript(ast.Attribute(_, "environ"), key, ast.Load()):
                pass
            case ast.Compare(key, _, [ast.Attribute(_, "environ")]):
                pass
            case _:
                continue
        yield key.value if isinstance(key, ast.Constant) else constants[ast.unparse(key)]


def test_the_table_is_complete(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "api.md").read_text()
    table = page.partition("## Environment variables")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == set(variables_read())
