"""The adapter for vLLM 0.19.1, the last release whose wheel has code for Volta.

That release runs the same layer and builder as the current ones, over the same `serving/`. This
package holds only what differs, so the rest of the plugin never asks which version it is on.
"""
