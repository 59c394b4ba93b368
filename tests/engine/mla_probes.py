"""Functions that run in an engine's workers, and count into their report's `events`."""

FOREIGN_KERNELS = ("flash::", "flash_fwd", "fmha", "_mla", "merge_attn_states", "gather_and_maybe")
INDUCTOR_KERNELS = ("triton_poi_", "triton_red_", "triton_per_", "triton_for_")
"""They are named after the operators around them, which may be vLLM's MLA operator."""


def count_forms(worker):
    """Steps by the forms of MLA that they take, and by their chunks of context."""
    from attn_backend.integrations.vllm.mla.builder import MlaBuilder

    build = MlaBuilder.build

    def counted(*args, **kwargs):
        step = build(*args, **kwargs)
        forms = [name for name in ("latent", "expanded") if getattr(step, name)]
        worker.probed_events[" and ".join(forms)] += 1
        if step.expanded:
            worker.probed_events[f"{len(step.expanded.chunks)} chunks"] += 1
        return step

    MlaBuilder.build = counted


def keep_latent(worker):
    """Build again as for Kimi-K3, LoRA or batch invariance, which need a GPU's kernels."""
    from vllm.config import set_current_vllm_config

    from attn_backend.integrations.vllm.mla import builder

    builder._can_expand = lambda layer: False
    with set_current_vllm_config(worker.vllm_config):
        worker.model_runner.initialize_kv_cache(worker.model_runner.kv_cache_config)


def count_kernels(worker):
    """Launches of ours, and by name those of vLLM's kernels for MLA."""
    from torch.profiler import ProfilerActivity, profile

    from attn_backend.jit import counters

    execute = worker.model_runner.execute_model

    def traced(*args, **kwargs):
        before = counters.launches
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            result = execute(*args, **kwargs)
        worker.probed_events["our launches"] += counters.launches - before
        for event in trace.key_averages():
            if event.key.startswith(("attn_backend_", *INDUCTOR_KERNELS)):
                continue
            if any(mark in event.key.lower() for mark in FOREIGN_KERNELS):
                worker.probed_events[f"kernel {event.key}"] += event.count
        return result

    worker.model_runner.execute_model = traced
