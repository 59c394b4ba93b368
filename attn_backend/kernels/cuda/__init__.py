"""The CUDA families. Folders go by card, then by job, as in `csrc/kernels`."""
