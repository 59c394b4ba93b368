"""The device code and the Python that configures it are laid out alike."""

from pathlib import Path

from attn_backend.jit.source import CSRC
from attn_backend.kernels import cuda


def test_each_kernel_has_a_python_module_at_its_path_or_its_folders():
    kernels = [path.relative_to(CSRC / "kernels") for path in CSRC.rglob("*.cu")]

    def has_module(path):
        return (Path(cuda.__file__).parent / path).with_suffix(".py").exists()

    assert kernels and [x for x in kernels if not has_module(x) and not has_module(x.parent)] == []
