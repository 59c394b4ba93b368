"""What the CUDA families share: the planner, the lean kernel, the cache write and launching."""
