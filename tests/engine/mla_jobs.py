"""What the tests of MLA and of decode context parallelism share."""

from dataclasses import replace

from tests.engine.gpu_modes import SHARING, compiled
from tests.engine.jobs import Job, seeded_requests, with_factors
from tests.engine.mla_probes import count_forms

SETTINGS = {
    "attention_backend": "attn_backend",
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "block_size": 16,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 150,
    "kv_cache_memory_bytes": 2**26,
}
DRAFTS = {"method": "draft_model", "num_speculative_tokens": 3}
TWO_RANKS = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
MOST_VERIFY_STEPS = 12
"""Of a `drafted` job. It takes over 20 if no draft is accepted."""
# The last prompt is prefilled beside the others' decodes, until its context takes two chunks.
SHAPES = [(1, 10), (140, 9), (21, 8), (900, 4)]
FACTORS = (1.4, None, 0.7, 1.2)
SCORED = with_factors(seeded_requests(SHAPES, forced=True), FACTORS)
GREEDY = with_factors(seeded_requests(SHAPES), FACTORS)

DEEPSEEK = Job("mla", "deepseek", SCORED, SETTINGS, rounds=2, probes=(count_forms,))
# It has sinks and no window. A prompt of one token leaves a second rank without keys.
GRANITE = Job(
    "sinks",
    "granite-sinks",
    with_factors(seeded_requests([(1, 6), (21, 5), (70, 4)], forced=True), FACTORS),
    SETTINGS | {"max_num_batched_tokens": 48, "hf_overrides": {"sliding_window": None}},
    rounds=2,
)


def variant(name, job=DEEPSEEK, **settings):
    return replace(job, name=name, settings=job.settings | settings, rounds=1)


def on_gpu(job=DEEPSEEK):
    settings = job.settings | SHARING | {"dtype": "bfloat16"}
    del settings["block_size"]  # Each backend takes the size that it prefers.
    return compiled(replace(job, settings=settings, probes=()), prefill_tokens=(8, 32))


def drafted(job, **speculation):
    """The model drafts for itself, so only a fault or a factor loses a draft."""
    requests = (*GREEDY[:3], replace(seeded_requests([(200, 16)])[0], wave=1))
    model = job.model.replace("deepseek", "deepseek-v2")  # vLLM takes V3 to draft by MTP.
    return replace(
        variant(f"{job}-drafts", job, speculative_config=DRAFTS | speculation),
        model=model,
        drafter=model,
        requests=requests,
        imitated_graphs="FULL_DECODE_ONLY",
    )
