"""Importing this package lets transformers take `attn_implementation="attn_backend"`.

As in eager attention, a model's mask decides which keys a query sees. `masks` makes it, `forward`
attends under it, and `loading` refuses the models that `forward` cannot serve. Continuous batching
has no mask: `hooks` leads it to `paged`.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from attn_backend.integrations.transformers.context_parallel import ContextParallel
from attn_backend.integrations.transformers.forward import attention_forward
from attn_backend.integrations.transformers.hooks import take_over_managers
from attn_backend.integrations.transformers.loading import NAME, check_models_as_they_load
from attn_backend.integrations.transformers.masks import make_mask

__all__ = ["ContextParallel"]

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
check_models_as_they_load()
take_over_managers()
