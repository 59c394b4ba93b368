"""Process-wide tallies, by which tests show that nothing compiles or launches unasked."""

compiles = 0
"""Kernels made ready in this process, whether by NVRTC or from the disk cache."""

launches = 0
