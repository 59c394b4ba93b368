"""What it takes to run vLLM's CUDA wheel on a CPU, for the demo and for tests."""
