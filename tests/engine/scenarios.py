"""Jobs that the CPU and a GPU both run. Each holds only the settings that are its point."""

from dataclasses import replace

from tests.engine import dflash
from tests.engine.configs import MIMO_FOR_VLLM
from tests.engine.jobs import Job, seeded_requests, with_factors
from tests.engine.media import IMAGE_MARK, PLAIN_TOKENS

# Within a window; crossing it; longer than a step of the CPU's engines.
TEXTS = seeded_requests([(7, 5), (46, 5), (150, 4)], forced=True, vocabulary=PLAIN_TOKENS)
SHORT_TEXTS = seeded_requests([(4, 5), (31, 3), (60, 4)], forced=True)
PASSAGES = seeded_requests([(1, 0), (70, 0), (19, 0)])
TOKENIZED = {"skip_tokenizer_init": False}
SMALL_PAGES = {"block_size": 16}
WHOLE_PROMPTS = {"max_num_batched_tokens": 512}


def _with_images(request, *places):
    prompt = list(request.prompt)
    for place in places:
        prompt[place] = IMAGE_MARK
    return replace(request, prompt=tuple(prompt), images=places)


def _kind(model, layout, requests=TEXTS, **settings):
    """Every kind takes another of vLLM's cache layouts, which costs no further engine."""
    return Job(model, model, requests, settings, {"VLLM_KV_CACHE_LAYOUT": layout})


QWEN3 = _kind("qwen3", "LHBNC")
BLOOM = _kind("bloom", "BLHNC")
GEMMA2 = _kind("gemma2", "LBHNC")
# Two images in one step; none; one beyond the window and the first step. Then the first request
# again, whose cached pages end within its second image.
_PICTURED = _with_images(TEXTS[0], 1, 6)
GEMMA3 = _kind(
    "gemma3-images",
    "LBNHC",
    (_PICTURED, TEXTS[1], _with_images(TEXTS[2], 120), replace(_PICTURED, wave=1)),
    max_num_batched_tokens=128,
    limit_mm_per_prompt={"image": 2},
    **TOKENIZED,
)
GEMMA4 = _kind("gemma4", "BLNHC", kv_sharing_fast_prefill=True)
LLAMA4 = _kind("llama4", "BHLNC", **SMALL_PAGES)
MIMO = _kind("mimo", "LBNHC", hf_overrides=MIMO_FOR_VLLM)
HRM = _kind("hrm", "LBNHC", enable_chunked_prefill=False, **WHOLE_PROMPTS)
LFM2 = _kind("lfm2", "LBNHC", seeded_requests([(7, 5), (526, 5), (40, 4)], forced=True))
LFM2 = replace(LFM2, settings={"block_size": 528, "max_model_len": 1024})
BERT = _kind(
    "bert",
    "LBNHC",
    PASSAGES,
    runner="pooling",
    pooler_config={"task": "token_embed"},
    max_model_len=96,
    **TOKENIZED,
)
MODERNBERT = replace(BERT, name="modernbert", model="modernbert")
WHISPER = _kind(
    "whisper",
    "LBNHC",
    tuple(replace(request, sound=seed) for seed, request in enumerate(SHORT_TEXTS)),
    max_model_len=128,
    **TOKENIZED,
    **WHOLE_PROMPTS,
)
KINDS = (QWEN3, BLOOM, GEMMA2, GEMMA3, GEMMA4, LLAMA4, MIMO, HRM, LFM2, BERT, MODERNBERT, WHISPER)

_SCHEME = {"num_bits": 8, "type": "float", "strategy": "attn_head", "symmetric": True}
_QUANTISATION = {
    "quant_method": "compressed-tensors",
    "format": "dense",
    "config_groups": {},
    "kv_cache_scheme": _SCHEME,
}
HEAD_SCALES = Job(
    "head-scales",
    "qwen3-head-scales",
    TEXTS,
    {"hf_overrides": {"quantization_config": _QUANTISATION}, "kv_cache_dtype": "fp8"},
)

# MiMo has sinks too, and vLLM cannot reload gpt-oss's unquantised experts.
RELOADED = Job("reloaded", "mimo", SHORT_TEXTS, MIMO.settings, starts_as="mimo-reseeded")

# A model that drafts for itself has every draft accepted, if the drafter's attention is right.
SELF_DRAFTED = Job(
    "self-drafted",
    "qwen3",
    seeded_requests([(14, 9), (45, 13)]),
    {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 3}},
    drafter="qwen3",
)


def dflash_drafted(name, **speculation):
    """Where the block is most of the keys; crossing the drafter's window; longer than a step."""
    speculation |= {"method": "dflash", "num_speculative_tokens": dflash.DRAFTS}
    return Job(
        name,
        "qwen3",
        seeded_requests([(2, 7), (20, 6), (110, 3)]),
        {"speculative_config": speculation},
        drafter=dflash.NAME,
        probes=(dflash.record_drafts,),
    )


# vLLM chooses a DFlash drafter's backend itself, unless this names one.
DFLASH = dflash_drafted("dflash", attention_backend="attn_backend")

# One prompt, sent again and again. Each entry says whether it may find the earlier ones' pages.
_REPEATED = seeded_requests([(40, 2)], forced=True)[0]
_FORGED = "softmax_scale_factor=1.5:"
_REPEATS = [
    ({"factor": None}, False),
    ({"factor": 1.5}, False),
    ({"factor": 0.5}, False),
    ({"factor": 1.5, "salt": "a"}, False),
    ({"factor": None, "salt": _FORGED}, False),
    ({"factor": 1.5}, True),
    ({"factor": 1}, True),
    ({"factor": 1.5, "salt": "a"}, True),
    ({"factor": 1.5, "salt": "b"}, False),
]
HITS = [hits for _, hits in _REPEATS]
BAD_FACTORS = (0, -1.0, float("inf"), float("nan"), 1e30, "1.2", True, [1.2])
PREFIXES = Job(
    "scaled-prefixes",
    "qwen3",
    tuple(replace(_REPEATED, wave=wave, **fields) for wave, (fields, _) in enumerate(_REPEATS)),
    SMALL_PAGES,
    rejected=tuple(replace(_REPEATED, factor=factor) for factor in BAD_FACTORS),
)

# Five requests for three places, in a cache that three of them outgrow.
CROWDED = Job(
    "crowded",
    "qwen3",
    with_factors(seeded_requests([(30, 6), (31, 7), (29, 6), (12, 3), (20, 3)], forced=True)),
    {"max_num_seqs": 3, "max_model_len": 64, "block_size": 16, "num_gpu_blocks_override": 8},
)

# The same request alone, then last in a batch that cuts its prompt elsewhere.
_LONG, _NEIGHBOUR = seeded_requests([(300, 3), (95, 3)], forced=True)
INVARIANT = Job(
    "batch-invariant",
    "qwen3",
    (_LONG, replace(_NEIGHBOUR, wave=1), replace(_LONG, wave=1)),
    {"enable_prefix_caching": False, "max_num_batched_tokens": 96},
    {"VLLM_BATCH_INVARIANT": "1"},
)

# The second round finds its pages on disk. The harness gives the connector its folder.
CONNECTED = Job(
    "connected",
    "qwen3",
    TEXTS[1:2],
    SMALL_PAGES
    | {
        "enable_prefix_caching": False,
        "kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"},
    },
    rounds=2,
)

# One request for two ranks, whose experts make them step together.
DATA_PARALLEL = Job(
    "data-parallel",
    "gpt-oss",
    with_factors(seeded_requests([(20, 4)])),
    {"data_parallel_size": 2, "api_server_count": 1},
    {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
    served=True,
)


def sharing(name, model, groups, size, common, grouped, **settings):
    """A prompt for all, and one for each group. Its peer is the same engine with sharing off."""
    texts = seeded_requests(
        [(common, 1), *[(grouped, 1)] * groups, *((3 + i % 29, 6) for i in range(groups * size))],
        forced=True,
    )
    root, branches, leaves = texts[0], texts[1 : 1 + groups], texts[1 + groups :]
    requests = tuple(
        replace(leaf, prompt=root.prompt + branches[index % groups].prompt + leaf.prompt)
        for index, leaf in enumerate(leaves)
    )
    settings |= {"max_num_seqs": len(requests)}
    probes = ("probe_report_savings_at_once", "probe_count_fusions")
    job = Job(name, model, requests, settings, probes=probes, checked=2)
    off = settings | {"additional_config": {"share_prefixes": False}}
    return replace(job, peer=replace(job, name=f"{name}-off", settings=off))


def scaled(job):
    return replace(job, requests=with_factors(job.requests))


def unscaled(job):
    return tuple(replace(request, factor=None) for request in job.requests)
