"""The backend for ordinary layers under `--decode-context-parallel-size`."""
