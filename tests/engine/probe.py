"""A worker extension through which tests look inside a running engine."""

import inspect
import os
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import torch
from vllm.compilation.counter import compilation_counter
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.platforms import CpuArchEnum, current_platform
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from attn_backend.jit import counters
from attn_backend.kernels.cuda import sharing
from attn_backend.serving import savings
from attn_backend.serving.writing_plan import WritingPlan
from tests.engine import microbatches
from tests.engine.jobs import SHARE_READILY

if os.environ.get(SHARE_READILY):
    sharing._MERGE_NS = 0


def _capture_closures(manager, create_forward, *_args, **_kwargs):
    """Like a graph, a closure keeps the metadata and the buffers that it was made with."""
    if "warmup" in inspect.signature(create_forward).parameters:  # vLLM 0.34
        create_forward = partial(create_forward, warmup=False)
    for descriptor in manager._capture_descs[CUDAGraphMode.FULL]:
        replay = partial(create_forward(descriptor), CUDAGraphMode.NONE)
        replay()
        manager.graphs[descriptor] = SimpleNamespace(replay=replay)
    manager._graphs_captured = True


class Probe:
    def probe_imitate_graphs(self, mode):
        """Set the CPU engine up again, with vLLM's own padding and dispatch of full graphs."""
        compilation, scheduler = self.compilation_config, self.scheduler_config
        compilation.cudagraph_mode = CUDAGraphMode[mode]
        compilation.decode_cudagraph_capture_request_sizes = [scheduler.max_num_seqs]
        compilation.prefill_cudagraph_capture_token_sizes = [8, scheduler.max_num_batched_tokens]
        compilation.max_cudagraph_capture_size = scheduler.max_num_batched_tokens
        CudaGraphManager.capture = _capture_closures
        current_platform.graph_pool_handle = object
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.initialize_kv_cache(self.model_runner.kv_cache_config)
            if self.model_runner.kv_cache_config.needs_kv_cache_zeroing:
                self.model_runner._init_kv_zero_meta()  # It holds the old cache's addresses.
        self.model_runner.capture_model(profile_only=True)  # A CPU has no workspace to lock.

    def probe_start(self, fp8_scales):
        """Called once the engine is warm. Scales change in place, beneath any captured graph."""
        has_scales = self.cache_config.cache_dtype in ("fp8", "fp8_e5m2")
        if has_scales and self.vllm_config.quant_config is None:
            for layer in self.compilation_config.static_forward_context.values():
                for name in fp8_scales.keys() & dict(layer.named_buffers()):
                    getattr(layer, name).fill_(fp8_scales[name])

        self.probed_compiles = counters.compiles
        self.probed_steps = Counter()
        self.probed_events = Counter()
        self.probed_preemptions = 0
        self.probed_drafts = []
        prepare_inputs = self.model_runner.prepare_inputs

        def count_step(scheduled, requests, descriptor, *args):
            decodes = requests.num_scheduled_tokens == 1
            kind = "decode" if decodes.all() else "mixed" if decodes.any() else "prefill"
            if scheduled.scheduled_spec_decode_tokens:
                kind = "verify"
            self.probed_preemptions += len(scheduled.preempted_req_ids or ())
            self.probed_steps[descriptor.cg_mode.name, kind] += 1
            return prepare_inputs(scheduled, requests, descriptor, *args)

        self.model_runner.prepare_inputs = count_step

    def probe_imitate_microbatches(self):
        microbatches.imitate(self.model_runner, self.probed_events)

    def probe_multiply_row_by_row(self):
        """Stand in for vLLM's batch-invariant kernels, which the interpreter takes minutes over."""
        from vllm.model_executor.determinism import batch_invariant

        if batch_invariant._batch_invariant_LIB is not None:
            batch_invariant._batch_invariant_LIB._destroy()
        linear = torch.nn.functional.linear

        def by_row(rows, *args):
            return torch.stack([linear(row.clone(), *args) for row in rows])

        torch.nn.functional.linear = by_row

    def probe_convolve_in_torch(self):
        """A hybrid model's other layers decode with vLLM's CPU library, except on Arm."""
        current_platform.get_cpu_architecture = lambda: CpuArchEnum.ARM

    def probe_other_masks(self):
        """Ask each builder for a non-causal step without notice, then for a flag per request."""
        lengths = torch.tensor([0, 2], dtype=torch.int32)
        step = SimpleNamespace(
            num_reqs=1,
            max_query_len=2,
            query_start_loc=lengths,
            seq_lens=lengths[1:],
            block_table_tensor=lengths[None, :1],
            slot_mapping=None,
        )
        for (group,) in self.model_runner.attn_groups:
            step.causal = False
            for plan in {plan for plan, _ in group.build_metadata(step).launches.values()}:
                self.probed_events[f"window {plan.problem.window}"] += 1
            step.causal = lengths[1:]
            try:
                group.build_metadata(step)
            except ValueError as error:
                self.probed_events["refused flags"] += "causal flag" in str(error)

    def probe_report_savings_at_once(self):
        savings.SAMPLE_SECONDS = savings.REPORT_SECONDS = 0

    def probe_count_fusions(self):
        """Which layers give an FP8 output, and which attention calls also write the cache."""
        events, write_and_run = self.probed_events, WritingPlan.write_and_run
        for layer in self.compilation_config.static_forward_context.values():
            if problem := getattr(getattr(layer, "impl", None), "_problem", None):
                events["fp8 outputs"] += problem.out_dtype.itemsize == 1

        def counted(*args, **kwargs):
            events["fused writes"] += 1
            return write_and_run(*args, **kwargs)

        WritingPlan.write_and_run = counted

    def probe_count_drafts(self):
        speculator, events = self.model_runner.speculator, self.probed_events
        prepare, run = speculator._prepare_decode_inputs, speculator._run_fused_multi_step_decode

        def count_rejected(batch, rejected, requests, *args):
            events["rejected drafts"] += int(rejected[:requests].sum())
            return prepare(batch, rejected, requests, *args)

        def count_graphs(requests, skip_attention, descriptor, *args):
            events["fused draft graphs"] += descriptor.cg_mode == CUDAGraphMode.FULL
            return run(requests, skip_attention, descriptor, *args)

        speculator._prepare_decode_inputs = count_rejected
        speculator._run_fused_multi_step_decode = count_graphs

    def probe_usage(self):
        on_card = 0 if current_platform.is_cpu() else torch.cuda.memory_reserved()
        return {"compiles": counters.compiles, "bytes_on_card": on_card}

    def probe_report(self):
        """Plain lists and numbers, which is all that vLLM carries between processes."""
        layers = self.compilation_config.static_forward_context.values()
        inductor = compilation_counter
        compiled = inductor.num_backend_compilations + inductor.num_aot_artifacts_loaded > 0
        if current_platform.is_cpu():  # There vLLM compiles without the backend that counts.
            compiled = any(vars(each).get("compiled") for each in self.get_model().modules())
        return {
            "steps": [[*step, count] for step, count in self.probed_steps.items()],
            "compiles_at_start": self.probed_compiles,
            "compiles_at_end": counters.compiles,
            "plugin_modules": [
                name.removeprefix("attn_backend.integrations.vllm.")
                for name in sys.modules
                if name.startswith("attn_backend.integrations.vllm.")
            ],
            "extensible_cache": bool(self.cache_config.enable_extensible_kv_cache),
            "preemptions": self.probed_preemptions,
            "cache_layout": self.cache_config.get_resolved_kv_cache_layout().name,
            "problems": [list(problem) for problem in sorted(set(self._probe_problems()))],
            "events": dict(self.probed_events),
            "compiled": compiled,
            "quantised_queries": any(getattr(each, "query_quant", None) for each in layers),
            "drafts": self.probed_drafts,
        }

    def _probe_problems(self):
        for layer in self.compilation_config.static_forward_context.values():
            cache = getattr(getattr(layer, "impl", None), "_kv_view_cache", None)
            if hasattr(cache, "keys") and hasattr(cache, "values"):
                yield cache.keys.shape[-1], cache.values.shape[-1], cache.keys.shape[1]
