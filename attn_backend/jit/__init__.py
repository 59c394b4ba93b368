"""Compile CUDA C++ with NVRTC, cache it on disk and launch it."""
