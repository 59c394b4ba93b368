"""Run `attn-backend compare` with a job's settings as flags, and its requests as `--prompts`."""

import json
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from vllm.model_executor.models import registry

from attn_backend import cli
from tests.engine.offline import withhold
from tests.engine.served import as_flags
from tests.engine.stubborn import ignore_the_flag


class Printed(NamedTuple):
    status: int
    out: str
    err: str


def run(job, model_path):
    registry._run_in_subprocess = lambda inspect_class: inspect_class()  # As `offline` does.
    if job.dropped:
        withhold(job.dropped)
    ignore_the_flag()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        prompts, out, err = (Path(tempfile.tempdir, name) for name in ("prompts", "out", "err"))
        flags = as_flags(job.settings)
        if job.requests:
            prompts.write_text("\n".join(json.dumps(_record(each.prompt)) for each in job.requests))
            flags.append(f"--prompts={prompts}")
        with _captured(sys.stdout, out), _captured(sys.stderr, err):
            status = cli.main(["compare", model_path, *flags])
        for log in prompts.parent.glob("*/*.log"):
            print(log.read_text())
        return Printed(status, out.read_text(), err.read_text())


def _record(prompt):
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]} if "?" in prompt else prompt
    return {"prompt_token_ids": prompt}


@contextmanager
def _captured(stream, path):
    """By descriptor, so that what vLLM's loggers print counts too."""
    saved = os.dup(stream.fileno())
    with path.open("w") as file:
        os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        stream.flush()
        os.dup2(saved, stream.fileno())
        stream.write(path.read_text())
