"""Describe one run of the engine, and what comes back from it."""

import random
from dataclasses import dataclass, field

VOCABULARY = 512
WINDOW = 128
# Unequal and not powers of two, so that a swapped or a missing factor shows.
FP8_SCALES = {"_q_scale": 0.3, "_k_scale": 0.11, "_v_scale": 0.045}


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...] | str
    length: int
    """Tokens to generate."""
    forced: tuple[int, ...] | None = None
    """Tokens to generate in place of the greedy ones, so that engines score the same text."""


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
    alone: bool = False
    """Whether the job needs the machine to itself."""
    imitated_graphs: str | None = None
    """A `cudagraph_mode` whose capture and replay are acted out on the CPU."""
    dropped: str | None = None
    """An argument to withhold from our attention layers, to show that a test can fail."""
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


@dataclass(frozen=True)
class WorkerReport:
    steps: dict[tuple[str, str], int]
    """How many steps ran, by graph mode and by "decode", "verify", "prefill" or "mixed"."""
    compiles_at_start: int
    compiles_at_end: int
    plugin_modules: list[str]
    extensible_cache: bool


@dataclass(frozen=True)
class Outcome:
    completions: list[Completion]
    workers: list[WorkerReport]


def seeded_requests(shapes, *, forced=False):
    """Random prompts, from pairs of a prompt's length and the number of tokens to generate."""
    generator = random.Random(0)

    def tokens(count):
        return tuple(generator.choices(range(VOCABULARY), k=count))

    return tuple(
        Request(tokens(prompt), length, tokens(length) if forced else None)
        for prompt, length in shapes
    )
