"""Kernels that need sm_80's cp.async. `hopper` and `ampere` both use them."""
