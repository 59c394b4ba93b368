"""Run a job on a model whose layers choose their own backend, as DeepSeek V4's do.

`STUBBORN_LAYERS` in the job's environment says which: "windowed" or "all".
"""

import os

from vllm.model_executor.layers.attention import attention
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.engine import offline


def run(job, model_path):
    ignore_the_flag()
    return offline.run(job, model_path)


def ignore_the_flag():
    select, which = attention.get_attn_backend, os.environ.get("STUBBORN_LAYERS")

    def choose(*args, **kwargs):
        if which == "all" or (which == "windowed" and kwargs["has_sliding_window"]):
            return AttentionBackendEnum.TRITON_ATTN.get_class()
        return select(*args, **kwargs)

    attention.get_attn_backend = choose
