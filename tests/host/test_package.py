import re
import subprocess
import sys

import attn_backend


def test_importing_loads_neither_vllm_nor_cuda():
    """torch may load parts of `cuda.bindings` itself, so only what comes after it counts."""
    script = """
import sys, torch
before = set(sys.modules)
import attn_backend, attn_backend.cli
roots = {name.partition(".")[0] for name in set(sys.modules) - before}
print(sorted(roots & {"vllm", "cuda", "triton", "transformers"}), torch.cuda.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] False\n"


def test_the_api_page_covers_the_public_names_and_its_examples_run(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "api.md").read_text()
    assert [name for name in attn_backend.__all__ if f"`{name}`" not in page] == []
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    scope = {}
    for example in examples:
        exec(example, scope)
