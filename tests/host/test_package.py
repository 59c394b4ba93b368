import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import attn_backend

# A part may import itself, and the parts on the lines below its own.
LAYERS = [
    ("__main__",),
    ("cli",),
    ("commands",),
    ("integrations", "verify"),
    ("parallel",),
    ("nn", "serving", "__init__"),
    ("ops",),
    ("autograd",),
    ("call",),
    ("replays",),
    ("keywords", "kept_plans"),
    ("plan", "cache_write"),
    ("kernels",),
    ("checks", "modes", "jit"),
    ("spec", "reference", "overlap", "memo"),
    ("kv",),
]


def test_importing_loads_neither_vllm_nor_cuda():
    """torch may load parts of `cuda.bindings` itself, so only what comes after it counts."""
    script = """
import sys, torch
before = set(sys.modules)
import attn_backend, attn_backend.cli
attn_backend.cli._parser()
roots = {name.partition(".")[0] for name in set(sys.modules) - before}
print(sorted(roots & {"vllm", "cuda", "triton", "transformers"}), torch.cuda.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] False\n"


def test_serving_loads_no_engine():
    script = """
import importlib, pkgutil, sys
import attn_backend.serving as serving
for module in pkgutil.walk_packages(serving.__path__, "attn_backend.serving."):
    importlib.import_module(module.name)
print("attn_backend.serving.mla.split" in sys.modules, {"vllm", "transformers"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"


def run_examples(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    scope = {}
    for example in examples:
        exec(example, scope)
    return scope


def test_the_api_page_covers_the_public_names_and_its_examples_run(pytestconfig):
    page = pytestconfig.rootpath / "docs" / "api.md"
    assert [name for name in attn_backend.__all__ if f"`{name}`" not in page.read_text()] == []
    run_examples(page)


def test_the_readmes_example_runs(pytestconfig):
    assert run_examples(pytestconfig.rootpath / "README.md")["out"].isfinite().all()


def test_the_transformers_example_answers(pytestconfig, capsys):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    run_examples(pytestconfig.rootpath / "docs" / "transformers.md")
    answers = capsys.readouterr().out
    assert "Paris" in answers and "Rome" in answers


def _imports():
    """Each source file's path within the package, with each name that it imports."""
    root = Path(attn_backend.__file__).parent
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(root), (prefix + alias.name).split(".")


def test_imports_point_down():
    depth = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    for path, name in _imports():
        if name[0] == "attn_backend":
            importer = path.parts[0].removesuffix(".py")
            imported = name[1] if name[1:2] and name[1] in depth else "__init__"
            assert imported == importer or depth[imported] > depth[importer], (path, name)


def test_only_the_plugin_imports_vllm():
    importers = {path.parts[:2] for path, name in _imports() if name[0] == "vllm"}
    # The flash-attn core can use the copy of flash-attn that vLLM carries.
    assert importers - {("nn", "flash_providers.py")} == {("integrations", "vllm")}
