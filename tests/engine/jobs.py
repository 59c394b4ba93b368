"""Describe one run of the engine, and what comes back from it."""

import random
from dataclasses import dataclass, field, replace

VOCABULARY = 512
WINDOW = 128
IMAGE_SIDE, IMAGE_TOKENS = 24, 36
HOOK_MODULES = {"versions", "hooks", "scale_factor"}
"""All of the plugin that an engine loads under another backend."""
SHARE_READILY = "ATTN_BACKEND_TEST_SHARE_READILY"
"""If set, the planner takes the last merge as free, so that a small model's prefixes pay."""
# Unequal and not powers of two, so that a swapped or a missing factor shows.
FP8_SCALES = {"_q_scale": 0.3, "_k_scale": 0.11, "_v_scale": 0.045}


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...] | str
    length: int
    """Tokens to generate. With none, the prompt's hidden states come back."""
    forced: tuple[int, ...] | None = None
    """Tokens to generate in place of the greedy ones, so that engines score the same text."""
    factor: object = None
    """Its `softmax_scale_factor`, if it has one."""
    yarn: object = None
    """Its `yarn_factor`, if it has one."""
    rope: tuple[float, int] | None = None
    """The YaRN factor and the base length with which transformers loads the model for it."""
    salt: str | None = None
    images: tuple[int, ...] = ()
    """Seeds, one for each mark in the prompt."""
    sound: int | None = None
    """A seed."""
    wave: int = 0
    """A request is sent when those of earlier waves have finished. They are listed in order."""
    switch: str | None = None
    """A field to set in a server's request, such as "stream"."""

    @property
    def extras(self):
        extras = {"softmax_scale_factor": self.factor, "yarn_factor": self.yarn}
        return {key: value for key, value in extras.items() if value is not None} or None


@dataclass(frozen=True)
class Soak:
    """Random requests, from as many clients as the server has room for."""

    requests: int
    longest_prompt: int
    longest_answer: int
    yarn_factors: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    model: str
    """A seeded model's name, or a repository on the hub."""
    requests: tuple[Request, ...]
    settings: dict = field(default_factory=dict)
    """Arguments of `vllm.LLM`; for a server, its flags."""
    environment: dict = field(default_factory=dict)
    rounds: int = 1
    """Times that the requests are sent. Later rounds find their prompts in the prefix cache."""
    served: bool = False
    """Whether to go through `vllm serve`."""
    calls: dict[str, tuple[str, dict]] = field(default_factory=dict)
    """By name, paths and bodies to post to that server before `requests`."""
    soak: Soak | None = None
    """What to send that server in place of `requests`."""
    runner: str | None = None
    """The module of this folder whose `run` takes the job, if it is not a plain engine's."""
    compiled: bool = False
    """Whether its settings leave `torch.compile` on."""
    alone: bool = False
    """Whether the job needs the machine to itself."""
    imitated_graphs: str | None = None
    """A `cudagraph_mode` whose capture and replay are acted out on the CPU."""
    imitated_card: str | None = None
    """An AMD card of `tests.cards`, which the CPU stands in for."""
    emulated_card: str | None = None
    """An NVIDIA one, whose kernels run in the emulator."""
    imitated_fp8_products: bool = False
    """Whether the `torch` family says that it multiplies in FP8, so that q is quantised."""
    dropped: str | None = None
    """An argument to withhold from our attention layers, to show that a test can fail."""
    rejected: tuple[Request, ...] = ()
    """Requests that should each be turned away. They go first."""
    drafter: str | None = None
    """A seeded model that goes in `speculative_config`."""
    starts_as: str | None = None
    """A seeded model whose weights the engine loads first, before it reloads `model`'s."""
    sleep_level: int = 0
    """If set, the engine sleeps and wakes before its requests."""
    probes: tuple[str, ...] = ()
    """Methods of `probe.Probe` to call once the engine is up."""
    checked: int | None = None
    """If set, only so many leading requests are held to transformers."""
    peer: "Job | None" = None
    """The run whose errors this one's are held to."""

    def __str__(self):
        return self.name


@dataclass(frozen=True)
class Completion:
    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    cached_tokens: int = 0
    logprobs: tuple[dict[int, float], ...] = ()
    """For each generated position, the likeliest tokens' log-probabilities."""
    states: list[list[float]] | None = None


@dataclass(frozen=True)
class WorkerReport:
    steps: dict[tuple[str, str], int]
    """How many steps ran, by graph mode and by "decode", "verify", "prefill" or "mixed"."""
    compiles_at_start: int
    compiles_at_end: int
    plugin_modules: list[str]
    extensible_cache: bool
    preemptions: int
    cache_layout: str
    problems: list[list[int]]
    """The distinct head sizes, value sizes and page sizes of our layers."""
    events: dict[str, int]
    """What the job's probes counted."""
    compiled: bool
    """Whether vLLM ran Inductor, or loaded its output."""
    quantised_queries: bool
    drafts: list[list]
    """What `dflash.record_drafts` noted."""


@dataclass(frozen=True)
class Outcome:
    completions: list[Completion]
    workers: list[WorkerReport]
    rejections: list[str] = field(default_factory=list)
    """What each of the job's `rejected` was told; empty if it was served."""
    answers: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The status and the body of the answer to each of the job's `calls`."""


def seeded_requests(shapes, *, forced=False, vocabulary=VOCABULARY):
    """Random prompts, from pairs of a prompt's length and the number of tokens to generate."""
    generator = random.Random(0)

    def tokens(count):
        return tuple(generator.choices(range(vocabulary), k=count))

    return tuple(
        Request(tokens(prompt), length, tokens(length) if forced else None)
        for prompt, length in shapes
    )


def with_factors(requests, factors=(1.4, None, 0.7)):
    """The same requests, with the factors assigned in turn."""
    return tuple(
        replace(request, factor=factors[index % len(factors)])
        for index, request in enumerate(requests)
    )
