"""Compile CUDA C++ with NVRTC and launch it, and keep its kernels and Triton's on disk."""
