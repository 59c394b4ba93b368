"""A CPU platform that settles an engine's configuration as the rehearsed card would.

vLLM's CUDA platform cannot be imported without a driver.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from attn_backend.integrations.vllm.cpu.platform import Platform
from attn_backend.jit import rehearsal

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class CardPlatform(Platform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """`--dtype auto` takes the first, if the checkpoint's is not among them."""
        assert rehearsal.current is not None
        bfloat16 = [torch.bfloat16] if rehearsal.current.card.capability >= (8, 0) else []
        return [*bfloat16, torch.float16, torch.float32]

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        """The mode of CUDA graphs decides which plans an engine holds."""
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """None of the CPU's restrictions apply, since the model never runs."""
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
