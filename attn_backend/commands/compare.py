"""`attn-backend compare`."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from attn_backend.commands.machine import vllm_obstacle
from attn_backend.integrations.vllm import use_cpu_if_no_gpu
from attn_backend.integrations.vllm.compare import CompareError
from attn_backend.integrations.vllm.compare.prompts import read
from attn_backend.integrations.vllm.compare.report import Report
from attn_backend.integrations.vllm.compare.workload import Sizes

_ON_A_GPU = Sizes(batch_size=32, input_len=4096, output_len=128)
_ON_THE_CPU = Sizes(batch_size=2, input_len=40, output_len=4)  # Stock runs in an interpreter.
_NOT_FOR_VOLTA = (
    "which cannot make two engines decode the same text. Run `attn-backend check` for the "
    "results, and `vllm bench throughput` with each backend for the speed"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def size(group: argparse._ActionsContainer, flag: str, least: int, text: str) -> None:
        def number(given: str) -> int:
            if int(given) < least:
                raise argparse.ArgumentTypeError(f"it must be {least} or more")
            return int(given)

        group.add_argument(flag, type=number, metavar="N", help=text)

    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hub")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--prompts", type=Path, metavar="FILE", help='yours, with {"prompt": "..."} on each line'
    )
    fitted = "(default: {}, or what fits)".format
    size(source, "--input-len", 1, f"tokens of a random prompt {fitted(_ON_A_GPU.input_len)}")
    size(parser, "--output-len", 2, f"new tokens of a request {fitted(_ON_A_GPU.output_len)}")
    size(parser, "--batch-size", 1, f"requests at once {fitted(_ON_A_GPU.batch_size)}")
    size(parser, "--repeats", 1, "runs of which a timing is the median (default: 3)")
    parser.set_defaults(repeats=3)


def run(
    model: str, json: bool, prompts: Path | None, repeats: int, flags: Sequence[str], **sizes: int
) -> int:
    if obstacle := vllm_obstacle(on_volta_release=_NOT_FOR_VOLTA):
        print(obstacle, file=sys.stderr)
        return 1
    try:
        with redirect_stdout(sys.stderr):  # vLLM logs to standard output.
            report = _compare(model, flags, prompts, Sizes(**sizes), repeats)
    except CompareError as error:
        print(f"attn-backend compare stopped: {error}", file=sys.stderr)
        return 1
    print(report.as_json() if json else report.as_table())
    return int(not report.agrees)


def _compare(
    model: str, flags: Sequence[str], file: Path | None, asked: Sizes, repeats: int
) -> Report:
    began = time.monotonic()

    def progress(step: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {step}", file=sys.stderr, flush=True)

    prompts = read(file) if file else []
    usual = _ON_THE_CPU if use_cpu_if_no_gpu() else _ON_A_GPU
    # A core in another process would begin a batch before all of its requests had arrived.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    logs = Path(tempfile.mkdtemp(prefix="attn-backend-compare-"))
    progress(f"importing vLLM, whose logs go to {logs}")
    from attn_backend.integrations.vllm.compare.trials import Options, compare

    return compare(model, flags, Options(asked, usual, prompts, repeats), progress, logs)
