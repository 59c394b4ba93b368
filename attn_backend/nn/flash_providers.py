"""The builds of flash-attn, what each can do, and how each spells its packed call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from attn_backend.nn.config import AttentionConfig
from attn_backend.spec import Card

_HEAD_STEP = 8


@dataclass(frozen=True, kw_only=True)
class Provider:
    name: str
    module: str
    majors: tuple[int, ...]
    """The major compute capabilities that it runs on."""
    largest_head: int = 256
    unequal_heads: tuple[tuple[int, int], ...] = ()
    """The pairs (head size, value size) that it takes beside equal ones."""
    lse_keyword: str
    sinks_keyword: str | None = None
    alibi: bool = False
    backward: bool = True
    unbounded: int | None = -1
    """Its spelling of a window's open side."""
    fixed: tuple[tuple[str, Any], ...] = ()

    def refusal(self, card: Card, config: AttentionConfig) -> str | None:
        """Why it cannot serve `config` on `card`; None if it can."""
        sizes = (config.head_size, config.out_size)
        if config.sinks and self.sinks_keyword is None:
            return "it has no sinks"
        if config.alibi and not self.alibi:
            return "it has no ALiBi"
        if sizes not in self.unequal_heads:
            if sizes[0] != sizes[1]:
                return f"it does not take heads of {sizes[0]} with values of {sizes[1]}"
            if sizes[0] > self.largest_head or sizes[0] % _HEAD_STEP:
                return (
                    f"it takes heads that are multiples of {_HEAD_STEP}, up to {self.largest_head}"
                )
        if card.vendor != "nvidia" or card.capability[0] not in self.majors:
            capabilities = " or ".join(f"{major}.x" for major in self.majors)
            return f"it needs an NVIDIA card of compute capability {capabilities}"
        try:
            self.load()
        except (ImportError, AttributeError) as error:
            return f"{self.module} does not load ({error})"
        return None

    def load(self) -> Callable[..., Any]:
        return import_module(self.module).flash_attn_varlen_func


# The first that suits is taken, so those with a backward pass lead.
PROVIDERS = (
    Provider(
        name="fa3",
        module="flash_attn_interface",
        majors=(9,),
        unequal_heads=((192, 128),),
        lse_keyword="return_attn_probs",
    ),
    Provider(
        name="fa4",
        module="flash_attn.cute",
        majors=(9, 10, 11),
        largest_head=128,
        unequal_heads=((192, 128),),
        lse_keyword="return_lse",
        sinks_keyword="learnable_sink",
        unbounded=None,
    ),
    Provider(
        name="fa2",
        module="flash_attn",
        majors=(8, 9, 10, 11, 12),
        lse_keyword="return_attn_probs",
        alibi=True,
    ),
    Provider(
        name="vllm-fa3",
        module="vllm.vllm_flash_attn",
        majors=(9,),
        unequal_heads=((192, 128),),
        lse_keyword="return_softmax_lse",
        sinks_keyword="s_aux",
        backward=False,
        fixed=(("fa_version", 3),),
    ),
)


def choose(card: Card, config: AttentionConfig, name: str | None) -> Provider:
    """The first provider that serves `config` on `card`, or the one that `name` forces."""
    candidates = [provider for provider in PROVIDERS if name in (None, provider.name)]
    if not candidates:
        names = ", ".join(provider.name for provider in PROVIDERS)
        raise ValueError(f"provider is {name!r}; choose from {names}")
    causes = []
    for provider in candidates:
        if (cause := provider.refusal(card, config)) is None:
            return provider
        causes.append(f"not {provider.name}: {cause}")
    raise ValueError(f"no flash-attn serves this config ({'; '.join(causes)}); use NativeCore")
