"""Adapters that put our kernels behind other libraries' interfaces."""
