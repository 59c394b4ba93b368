"""What our name stands for on an untested vLLM, which imports it only if an engine selects it."""

from functools import cache
from typing import Any

from attn_backend.integrations.vllm import versions


def __getattr__(name: str) -> Any:
    if name == "CheckedFront":
        return _checked_front()
    raise AttributeError(name)


@cache
def _checked_front() -> type:
    if cause := versions.mismatch() or versions.incompatibility(selected=True):
        raise RuntimeError(cause)

    from attn_backend.integrations.vllm.front import Front
    from attn_backend.integrations.vllm.support import logger

    logger.warning(
        "attn_backend is untested on vLLM %s. Each hook that it relies on is there, but may have "
        "changed its meaning: `attn-backend compare MODEL` checks its answers.",
        versions.installed(),
    )
    return Front
