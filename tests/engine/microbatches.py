"""Act out dual-batch overlap in one worker, which vLLM runs only on several GPUs.

vLLM's own code splits each step and builds both halves' metadata. The halves then run in turn.
"""

from dataclasses import replace
from unittest import mock

from vllm.config import set_current_vllm_config
from vllm.forward_context import override_forward_context
from vllm.v1.worker.gpu import model_runner, ubatch_utils


class _InTurn(ubatch_utils.UBatchRunner):
    def run(self, model, inputs, state):
        outputs = []
        for half, context in zip(state.slices, state.forward_contexts, strict=True):
            batch = next(iter(context.attn_metadata.values())).batch
            silent = (batch.cu_seqlens_q.diff() == 0) & (batch.seqused_k > 0)
            self.events["requests with keys but no queries"] += int(silent.sum())
            with override_forward_context(context):
                outputs.append(model(**ubatch_utils.slice_model_inputs(inputs, half.token_slice)))
        self.events["split steps"] += 1
        return ubatch_utils.merge_ubatch_outputs(outputs)


def imitate(runner, events):
    config = runner.vllm_config
    config.parallel_config.enable_dbo = True
    with (
        set_current_vllm_config(config),
        mock.patch("torch.cuda.Stream"),
        mock.patch.multiple(
            ubatch_utils,
            create_sm_control_context=mock.DEFAULT,
            current_platform=mock.DEFAULT,
            current_stream=mock.DEFAULT,
            dbo_comm_stream_priority=mock.DEFAULT,
        ),
    ):
        runner.initialize_kv_cache(runner.kv_cache_config)
        runner.ubatch_runner = _InTurn(
            config,
            runner.device,
            runner.model_state,
            runner.attn_groups,
            runner.kv_cache_config,
            runner.max_num_reqs,
        )
    runner.ubatch_runner.events = events
    dispatch = model_runner.dispatch_cg_and_sync_dp

    def split(*args, **kwargs):
        """Padded as if for a busier rank, so that a short step's second half is all padding."""
        step, sync = dispatch(*args, **kwargs)
        return replace(step, num_tokens=max(step.num_tokens, 4), num_ubatches=2), sync

    model_runner.dispatch_cg_and_sync_dp = split
