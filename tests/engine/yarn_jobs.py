"""Jobs whose requests have YaRN factors, for the CPU and a GPU. The models reach 64 tokens."""

from dataclasses import replace

from tests.engine.configs import NATIVE_LENGTH
from tests.engine.jobs import Job, seeded_requests

FACTORS = [2, 4]


def requests(rows, base_length=NATIVE_LENGTH, *, forced=True):
    """Each row has a prompt's length, the output's, the `yarn_factor`, and the factor it means."""
    seeded = seeded_requests([row[:2] for row in rows], forced=forced)
    return tuple(
        replace(request, yarn=asked, rope=None if meant == 1 else (meant, base_length))
        for request, (*_, asked, meant) in zip(seeded, rows, strict=True)
    )


def job(name, model, requests, options=None, **settings):
    options = {"yarn_factors": FACTORS} | (options or {})
    settings = {"additional_config": options, "max_model_len": None, "block_size": 16} | settings
    return Job(f"yarn-{name}", f"short-{model}", requests, settings)


def native(job):
    """Its requests, as if the model had no YaRN."""
    return tuple(replace(request, rope=None) for request in job.requests)


# Five for four places. The longest takes two steps, and the last fills the native length exactly.
MIXED_ROWS = [
    (9, 6, 4, 4),
    (40, 4, None, 1),
    (150, 4, 4, 4),
    (62, 5, "auto", 2),
    (61, 3, "auto", 1),
]


def mixed(model, name=None, **settings):
    return job(name or model, model, requests(MIXED_ROWS), **settings)


# Like the real Qwen3's, this base length is below the native one.
BASE_LENGTH = 48
_PLAIN, _DOUBLED, _QUADRUPLED = (
    requests([(40, 2, factor, factor)], BASE_LENGTH)[0] for factor in (1, 2, 4)
)
# One prompt, sent again and again. Each entry says whether it may find the earlier ones' pages.
_REPEATS = [
    (replace(_PLAIN, yarn=None), False),
    (_DOUBLED, False),
    (_QUADRUPLED, False),
    (replace(_DOUBLED, factor=0.8), False),
    (replace(_PLAIN, factor=0.8), False),
    (replace(_DOUBLED, yarn=2.0), True),
    (replace(_PLAIN, yarn="auto"), True),
]
HITS = [hits for _, hits in _REPEATS]
QWEN3 = job(
    "qwen3",
    "qwen3",
    requests(MIXED_ROWS, BASE_LENGTH)
    + tuple(
        replace(request, wave=wave, salt="repeats")
        for wave, (request, _) in enumerate(_REPEATS, start=1)
    ),
    {"yarn_base_length": BASE_LENGTH},
)

# The first three outgrow the cache, and the third is preempted past the native length.
CROWDED = job(
    "crowded",
    "qwen2",
    requests([(79, 6, 2, 2), (47, 7, None, 1), (78, 6, 4, 4), (12, 3, None, 1)]),
    max_num_seqs=3,
    max_model_len=96,
    num_gpu_blocks_override=15,
)


def speculating(name, model="qwen3", drafter=None, **speculation):
    """Two end at their factors' limits, and the other crosses the native one."""
    rows = [(58, 6, None, 1), (122, 6, 2, 2), (60, 8, 4, 4)]
    speculation = {"num_speculative_tokens": 3} | speculation
    made = job(name, model, requests(rows, forced=False), speculative_config=speculation)
    return replace(made, drafter=drafter)


SELF_DRAFTED = speculating("self-drafted", drafter="short-qwen3", method="draft_model")
