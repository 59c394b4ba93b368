"""Run a test of the public API on the CPU, and on a GPU's own choice of family."""

import pytest

on_both_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
