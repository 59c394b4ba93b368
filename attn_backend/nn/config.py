"""What a model says about its attention, once, for every core."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from attn_backend.spec import check_count, check_scale, check_softcap


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    q_heads: int
    kv_heads: int
    head_size: int
    value_size: int | None = None
    """None is `head_size`."""
    softmax_scale: float | None = None
    """None is `head_size ** -0.5`."""
    causal: bool = True
    window_size_left: int = -1
    """Earlier tokens that a query sees; -1 is all. A model's window of W tokens is W - 1."""
    softcap: float = 0.0
    """If positive, a logit x becomes `softcap * tanh(x / softcap)`."""
    sinks: bool = False
    """Whether every call brings one sink logit per query head."""
    alibi: bool = False
    """Whether every call brings one ALiBi slope per query head."""

    def __post_init__(self) -> None:
        for name in ("q_heads", "kv_heads", "head_size"):
            check_count(name, getattr(self, name), 1)
        if self.q_heads % self.kv_heads:
            raise ValueError(
                f"q_heads is {self.q_heads}, not a multiple of kv_heads, {self.kv_heads}"
            )
        if self.value_size is not None:
            check_count("value_size", self.value_size, 1)
        if isinstance(self.softmax_scale, torch.Tensor):
            raise TypeError("softmax_scale must be a float here, not a tensor")
        if self.softmax_scale is not None:
            check_scale(self.softmax_scale)
        check_count("window_size_left", self.window_size_left, -1)
        check_softcap(self.softcap)
        for name in ("causal", "sinks", "alibi"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be a bool, not {type(value).__name__}")

    @property
    def scale(self) -> float:
        """The scale that every core passes on, so that none relies on a provider's default."""
        return self.head_size**-0.5 if self.softmax_scale is None else float(self.softmax_scale)

    @property
    def out_size(self) -> int:
        """Columns of one head of v and of the output."""
        return self.value_size or self.head_size

    @property
    def window(self) -> tuple[int, int]:
        """Inclusive (left, right) reach; -1 is no bound."""
        return self.window_size_left, 0 if self.causal else -1
