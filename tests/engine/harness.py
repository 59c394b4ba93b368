"""Run a test module's jobs, and measure what they return against transformers."""

import os
import pickle
import re
import subprocess
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import NamedTuple

import pytest
import torch

from tests.engine import dflash, models
from tests.engine.launcher import Schedule
from tests.engine.releases import INSTALLED, ROOT


def slow(job):
    return pytest.param(job, marks=pytest.mark.exhaustive)


def for_jobs(*jobs):
    """Run a test on each of `jobs`. The `results` fixture runs only those that tests ask for."""
    return pytest.mark.parametrize("job", jobs, ids=str)


class Errors(NamedTuple):
    """Mean absolute errors of log-probabilities, or of an encoder's hidden states."""

    overall: float
    worst_request: float

    def __str__(self):
        return f"{self.overall:.5f} overall, {self.worst_request:.5f} in the worst request"


class Results:
    def __init__(self, folder, model_paths):
        self._folder = folder
        self._model_paths = model_paths

    def log(self, job):
        return (self._folder / f"{job}.log").read_text(errors="replace")

    def result(self, job):
        """The job's outcome, or the traceback with which it failed."""
        path = self._folder / f"{job}.pickle"
        return pickle.loads(path.read_bytes()) if path.exists() else "it crashed or timed out"

    def outcome(self, job):
        result = self.result(job)
        if isinstance(result, str):
            pytest.fail(f"{job} failed. Its log ends:\n{self.log(job)[-2500:]}", pytrace=False)
        return result

    def reference(self, job, prompt, tokens, fp8="", request=None):
        path = self._model_paths[job.model]
        if request is None or not (
            request.factor or request.rope or request.images or request.sound is not None
        ):
            return models.reference_logprobs(path, prompt, tokens, fp8)
        return models.reference_logprobs(path, prompt, tokens, fp8, request)

    def shortfalls(self, job):
        """For each generated token, how far its log-probability is below transformers' best."""
        completions = self.outcome(job).completions
        expected = [request.length for request in job.requests] * job.rounds
        assert [len(completion.tokens) for completion in completions] == expected
        gaps = []
        for request, completion in zip(job.requests * job.rounds, completions, strict=True):
            logprobs = self.reference(job, completion.prompt, completion.tokens, request=request)
            chosen = logprobs[range(len(logprobs)), completion.tokens]
            gaps.append(logprobs.amax(dim=-1) - chosen)
        return torch.cat(gaps)

    def distance(self, job, other):
        """The mean absolute difference of two jobs' log-probabilities for the same forced text."""
        pairs = zip(self.outcome(job).completions, self.outcome(other).completions, strict=True)
        differences = [
            ours[token] - theirs[token]
            for completion, others in pairs
            for ours, theirs in zip(completion.logprobs, others.logprobs, strict=True)
            for token in ours.keys() & theirs.keys()
        ]
        return torch.tensor(differences).abs().mean().item()

    def savings(self, job):
        """The percentages of key reads that the engine's log says shared prefixes saved."""
        return [float(x) for x in re.findall(r"shared prefixes saved ([\d.]+)%", self.log(job))]

    def draft_shortfalls(self, job, *, causal=False):
        """The same for each token that DFlash drafted."""
        target = models.load(self._model_paths[job.model])
        return dflash.shortfalls(target, self.outcome(job), causal=causal)

    def errors(self, job, *, fp8_reference="", requests=None):
        """`requests` stand in for the job's own on transformers' side."""
        by_request = []
        completions = self.outcome(job).completions
        requests = (requests or job.requests) * job.rounds
        for request, completion in list(zip(requests, completions, strict=True))[: job.checked]:
            if not request.length:
                expected = models.reference_states(self._model_paths[job.model], request)
                by_request.append((torch.tensor(completion.states) - expected).abs().flatten())
                continue
            assert completion.tokens == request.forced
            expected = self.reference(
                job, completion.prompt, request.forced, fp8_reference, request
            ).tolist()
            differences = [
                logprob - row[token]
                for row, position in zip(expected, completion.logprobs, strict=True)
                for token, logprob in position.items()
            ]
            by_request.append(torch.tensor(differences).abs())
        means = torch.stack([errors.mean() for errors in by_request])
        return Errors(torch.cat(by_request).mean().item(), means.max().item())


@contextmanager
def _launcher(folder, release, on_gpu):
    folders = ROOT, release.packages, os.environ.get("PYTHONPATH")
    search_path = os.pathsep.join(str(each) for each in folders if each)
    environment = os.environ | {
        "PYTHONPATH": search_path,
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "ATTN_BACKEND_CPU": "0" if on_gpu else "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        **release.environment,
    }
    command = [release.python, "-m", "tests.engine.launcher", folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as launcher:
        try:
            yield launcher
        finally:
            launcher.terminate()


def run(jobs, folder, scratch, *, on_gpu, timeout, total_timeout, release=INSTALLED):
    """Logs and results go to `folder`, and the seeded checkpoints to `scratch`."""
    if not entry_points(group="vllm.general_plugins", name="attn_backend"):
        pytest.fail("vLLM finds the plugin by its entry point; run `pip install -e .` first")
    names = {name for job in jobs for name in (job.model, job.drafter, job.starts_as) if name}
    paths = {name: str(scratch / name) if name in models.SEEDED else name for name in names}
    folder.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        (folder / f"{job}.pickle").unlink(missing_ok=True)
    schedule = Schedule(jobs, paths, release, on_gpu, timeout, total_timeout)
    (folder / "schedule").write_bytes(pickle.dumps(schedule))
    results = Results(folder, paths)

    with _launcher(folder, release, on_gpu) as launcher:
        for name in paths.keys() & models.SEEDED:
            models.save_seeded(name, paths[name])
        launcher.stdin.close()
        for job in jobs:  # Forced tokens are known already, so score them while the engines run.
            for request in job.requests[: job.checked]:
                if request.forced and not request.images:
                    results.reference(job, request.prompt, request.forced, request=request)
        assert launcher.wait() == 0
    return results
