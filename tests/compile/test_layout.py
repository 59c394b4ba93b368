"""The device code and the Python that configures it are laid out alike."""

from pathlib import Path

from attn_backend.jit.source import CSRC
from attn_backend.kernels import cuda


def test_each_kernel_has_a_python_module_at_the_same_path():
    kernels = [path.relative_to(CSRC / "kernels") for path in CSRC.rglob("*.cu")]
    modules = [Path(cuda.__file__).parent / path.with_suffix(".py") for path in kernels]
    assert kernels and [path for path in modules if not path.exists()] == []
