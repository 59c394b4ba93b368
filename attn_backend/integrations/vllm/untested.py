"""What our name stands for on an untested vLLM, which imports it only if an engine selects it."""

from attn_backend.integrations.vllm import version_mismatch


def __getattr__(name: str) -> None:
    if name == "Refusal":
        raise RuntimeError(version_mismatch())
    raise AttributeError(name)
