"""Kernel families, and the choice between them."""
