"""Run a job through vLLM 0.19.1's `LLM`. It cannot force tokens, so it scores its own."""

import gc
import weakref
from collections import Counter
from copy import copy
from types import SimpleNamespace

import torch
from triton.runtime import interpreter
from vllm import LLM, SamplingParams
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from attn_backend.jit import counters
from attn_backend.serving import savings
from tests.engine import offline


def run(job, model_path):
    offline.LLM, offline.SamplingParams = _engine, _sampling
    offline._worker_report = SimpleNamespace
    torch.ops._C.gelu_tanh_and_mul = None  # Gemma looks it up, and then runs plain PyTorch.
    if "speculative_config" in job.settings:
        _allow_drafts()
    if job.model == "gemma4":
        _allow_unused_weights_to_be_missing()
    return offline.run(job, model_path)


def _engine(model, *, worker_extension_cls, enable_trace_replay, **settings):
    return LLM(model, worker_extension_cls=f"{__name__}.Probe", **settings)


def _sampling(*, logprobs, trace_decode_token_ids, **settings):
    return SamplingParams(logprobs=offline.LOGPROBS, **settings)


def _allow_drafts():
    """The CPU's runner only asserts that there are none, and loads no drafter."""
    construct, construct_base = CPUModelRunner.__init__, GPUModelRunner.__init__
    load = CPUModelRunner.load_model

    def hide_drafts(runner, *args):
        construct_base(runner, *args)
        runner.speculative_config = None

    def restore_drafts(runner, config, device):
        construct(runner, config, device)
        runner.speculative_config = config.speculative_config
        runner._copy_draft_token_ids_to_cpu = lambda *args, **kwargs: vars(runner).update(
            _draft_token_req_ids=list(runner.input_batch.req_ids)
        )
        runner._get_draft_token_ids_cpu = lambda: (
            torch.as_tensor(runner._draft_token_ids).tolist(),
            runner._draft_token_req_ids,
        )

    def load_both(runner, *args, **kwargs):
        load(runner, *args, **kwargs)
        runner.drafter.load_model(runner.model)

    GPUModelRunner.__init__, CPUModelRunner.__init__ = hide_drafts, restore_drafts
    CPUModelRunner.load_model = load_both
    convert = interpreter._implicit_cvt  # Triton 3.6's fails on a bool.
    interpreter._implicit_cvt = lambda arg: convert(int(arg) if isinstance(arg, bool) else arg)


def _allow_unused_weights_to_be_missing():
    """This release expects a K norm even in layers that share another's keys."""
    from vllm.model_executor.models.gemma4 import Gemma4ForCausalLM

    load = Gemma4ForCausalLM.load_weights

    def load_unchecked(model, weights):
        load(model, weights)

    Gemma4ForCausalLM.load_weights = load_unchecked


class _Closures(CUDAGraphWrapper):
    """Like a graph, each keeps the metadata and the buffers that it was made with."""

    def __init__(self, model):
        self.runnable, self.captured, self.is_debugging_mode = model, {}, False

    def __call__(self, **inputs):
        context = get_forward_context()
        if context.cudagraph_runtime_mode == CUDAGraphMode.FULL:
            context, inputs = self.captured.setdefault(context.batch_descriptor, (context, inputs))
        with override_forward_context(copy(context)):
            return self.runnable(**inputs)


class Probe:
    probed_profile = None

    def probe_imitate_graphs(self, mode):
        """Set the CPU engine up again, with vLLM's own padding and dispatch of full graphs."""
        compilation, scheduler = self.compilation_config, self.scheduler_config
        compilation.cudagraph_mode = CUDAGraphMode[mode]
        sizes = [scheduler.max_num_seqs, 4 * scheduler.max_num_seqs]
        compilation.cudagraph_capture_sizes = [*sizes, scheduler.max_num_batched_tokens]
        compilation.max_cudagraph_capture_size = scheduler.max_num_batched_tokens
        runner = self.model_runner
        cache_config = runner.kv_cache_config
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            stand_ins, trial_cache = self._imitate_memory_profile()
            runner.model = _Closures(runner.model)
            runner.initialize_kv_cache(cache_config)
            gc.collect()
            self.probed_profile = stand_ins, trial_cache() is not None
            for graph_mode, descriptors in runner.cudagraph_dispatcher.get_capture_descs():
                for descriptor in descriptors:
                    runner._warmup_and_capture(descriptor, graph_mode, num_warmups=0)
        assert runner.model.captured

    def _imitate_memory_profile(self):
        """As on a GPU: a pass with no cache, and then one on a small cache that is thrown away."""
        runner = self.model_runner
        layers = self.compilation_config.static_forward_context.values()
        ours = [layer.impl for layer in layers if hasattr(layer, "impl")]
        torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda: None
        runner._cleanup_profiling_kv_cache()
        self.cache_config.kv_cache_memory_bytes = None
        for impl in ours:
            impl._stand_ins = None
        runner._dummy_run(runner.max_num_tokens, is_profile=True)
        stand_ins = sum(len(impl._stand_ins) for impl in ours)

        runner._init_minimal_kv_cache_for_profiling()
        runner._dummy_run(runner.max_num_reqs, force_attention=True)
        trial_cache = weakref.ref(ours[0]._kv_view_cache.source)
        runner._cleanup_profiling_kv_cache()
        return stand_ins, trial_cache

    def probe_start(self, fp8_scales):
        if self.cache_config.cache_dtype == "fp8":
            for layer in self.compilation_config.static_forward_context.values():
                for name in fp8_scales.keys() & dict(layer.named_buffers()):
                    getattr(layer, name).fill_(fp8_scales[name])

        self.probed_compiles = counters.compiles
        self.probed_steps, self.probed_preemptions = Counter(), 0
        runner = self.model_runner
        execute, dispatch = runner.execute_model, runner._determine_batch_execution_and_padding

        def note_step(scheduled, *args):
            self.probed_preemptions += len(scheduled.preempted_req_ids or ())
            self.probed_step = scheduled
            return execute(scheduled, *args)

        def count_step(**batch):
            decodes = batch["num_scheduled_tokens_np"] == 1
            kind = "decode" if decodes.all() else "mixed" if decodes.any() else "prefill"
            if self.probed_step.scheduled_spec_decode_tokens:
                kind = "verify"
            mode, *_ = choice = dispatch(**batch)
            self.probed_steps[mode.name, kind] += 1
            return choice

        runner.execute_model, runner._determine_batch_execution_and_padding = note_step, count_step

    def probe_report_savings_at_once(self):
        savings.SAMPLE_SECONDS = savings.REPORT_SECONDS = 0

    def probe_report(self):
        return {
            "steps": self.probed_steps,
            "compiled": any(vars(each).get("compiled") for each in self.get_model().modules()),
            "profile": self.probed_profile,
            "late_compiles": counters.compiles - self.probed_compiles,
            "preemptions": self.probed_preemptions,
        }
