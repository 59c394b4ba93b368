"""Run continuous batching, and hold what it generates to eager attention."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from packaging.version import Version

needs_batching = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.25"), reason="needs transformers 5.25"
)
# Pages and steps are shorter than the prompts, and there are more requests than a step takes.
SMALL = {"page_size": 16, "num_blocks": 48, "max_batch_tokens": 24, "max_requests_per_batch": 3}
PADDING = {"q_padding_interval_size": 8, "kv_padding_interval_size": 64}


def prompts(lengths=(37, 1, 16, 50, 9), shared=0):
    generator = torch.Generator().manual_seed(1)
    prefix, *rests = (torch.randint(3, 97, (n,), generator=generator) for n in (shared, *lengths))
    return [prefix.tolist() + rest.tolist() for rest in rests]


def settings(**changes):
    return transformers.ContinuousBatchingConfig(**SMALL | changes, return_logprobs=True)


def generate(model, inputs, new_tokens=10, sampling=None, **changes):
    generation = transformers.GenerationConfig(
        max_new_tokens=new_tokens, eos_token_id=-1, **sampling or {"do_sample": False}
    )
    return list(model.generate_batch(inputs, generation, settings(**changes)).values())


@torch.no_grad()
def assert_as_eager(model, outputs, count, new_tokens=10, tolerance=1e-3):
    """Eager attention, on each request alone, gives its tokens the same log-probabilities."""
    assert [(each.error, len(each.generated_tokens)) for each in outputs] == (
        [(None, new_tokens)] * count
    )
    eager = copy.deepcopy(model).float()
    eager.set_attn_implementation("eager")
    for output in outputs:
        ids = torch.tensor(output.prompt_ids + output.generated_tokens, device=model.device)
        logits = eager(ids[None, :-1], use_cache=False).logits[0, -new_tokens:]
        expected = logits.log_softmax(-1).gather(1, ids[-new_tokens:, None])[:, 0].cpu()
        torch.testing.assert_close(torch.tensor(output.logprobs), expected, rtol=0, atol=tolerance)


def imitate_graphs(monkeypatch):
    """On the CPU. Like a CUDA graph, a replay sees new values in tensors, and no new numbers.

    The list that this returns grows at each replay.
    """
    from transformers.generation.continuous_batching import initialization, model_runner

    replays = []

    def capture(runner, forward, stream, *arguments):
        step = partial(forward, *arguments)
        step()
        graph = SimpleNamespace(replay=lambda: replays.append(step()), reset=lambda: None)
        runner.inputs_and_outputs.set_graph(graph)

    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "CUDAGraph")
    monkeypatch.setattr(model_runner, "get_memory_pools", lambda: (None, None))
    monkeypatch.setattr(model_runner.ModelRunner, "_capture_graph", capture)
    return replays
