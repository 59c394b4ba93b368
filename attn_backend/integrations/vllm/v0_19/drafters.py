"""Show a drafter's builder all of its layers.

This release makes the builder as soon as it has met the drafter's first layer, and lists the others
afterwards. Ours plans for each layer as it is made.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

from vllm.v1.spec_decode.eagle import SpecDecodeBaseProposer

from attn_backend.integrations.vllm import NAME


def install() -> None:
    initialise = SpecDecodeBaseProposer.initialize_attn_backend

    @wraps(initialise)
    def with_every_layer(drafter: Any, *args: Any, **kwargs: Any) -> None:
        config = drafter.vllm_config
        for name in drafter._draft_attn_layer_names:
            config.compilation_config.static_forward_context[name].is_draft_layer = True
        initialise(drafter, *args, **kwargs)
        for group in drafter.draft_attn_groups:
            if group.backend.get_name() == NAME:
                page_size = group.get_metadata_builder().kv_cache_spec.block_size
                group.create_metadata_builders(config, drafter.device, page_size)

    SpecDecodeBaseProposer.initialize_attn_backend = with_every_layer
