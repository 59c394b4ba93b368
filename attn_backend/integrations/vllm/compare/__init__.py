"""Run one model on vLLM's own backend and on ours, and set the results side by side."""


class CompareError(Exception):
    """Its message is for the user."""
