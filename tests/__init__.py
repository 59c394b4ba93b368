"""Tests. `make test` runs them; those marked `gpu` are skipped without a card."""
