"""The pieces of the benchmarks that run a whole vLLM engine."""
