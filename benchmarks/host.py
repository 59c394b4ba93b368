"""Measure the costs around attention: CPU time per call in a small engine, and the cache write."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from itertools import product

from benchmarks.llm.host_calls import STEP_TOKENS, host_calls
from benchmarks.llm.setup import (
    FA3,
    ORDINARY_MODELS,
    OURS,
    add_setup_options,
    card_gib,
    setups_from,
)
from benchmarks.llm.summary import failures, host_report
from benchmarks.llm.turns import Turns, waves
from benchmarks.llm.workloads import warm_up
from benchmarks.results import Record, add_result_options, provenance, save
from benchmarks.tables import plain_table

PARTS = ("calls", "write")
CACHES = ("bf16", "fp8")  # FA3 has no others.
SMALL_CONFIG = {"num_hidden_layers": 4}
SMALL_SETTINGS = {
    "max_num_batched_tokens": STEP_TOKENS,
    "max_model_len": 2048,
    "max_num_seqs": 64,
    "kv_cache_memory_bytes": 2**30,
    "enable_prefix_caching": False,
    # The calls are the same with torch.compile, which would only lengthen the start.
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    add_setup_options(parser, backends=[OURS, FA3], caches=[*CACHES])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    add_result_options(parser, "host.json")
    options = parser.parse_args(arguments)
    if not set(options.models).issubset(ORDINARY_MODELS):
        parser.error(f"MLA layers make other calls; choose from {', '.join(ORDINARY_MODELS)}")
    if not set(options.caches).issubset(CACHES):
        parser.error(f"FA3, the peer, has only these caches: {', '.join(CACHES)}")
    overrides = {"config": options.config, "settings": options.settings}
    results = {"suite": "host", **provenance(options.commit), **overrides, "runs": []}
    if "calls" in options.parts:
        # The experts' format changes no call, and MXFP4's kernels take minutes to compile.
        options.config = SMALL_CONFIG | {"quantization_config": None} | options.config
        options.settings = SMALL_SETTINGS | options.settings
        start, jobs = partial(warm_up, workloads=()), {"calls": host_calls}
        turns = Turns(results=results, out=options.out, warm_up=start, jobs=jobs)
        turns.run(waves(setups_from(options), card_gib()))
    if "write" in options.parts:
        _time_writes(results, options)
    print(host_report(results, plain_table))
    return 1 if failures(results) else 0


def _time_writes(results: Record, options: argparse.Namespace) -> None:
    # Imported here so that an engine's process, which loads this module, lets vLLM load torch.
    import torch

    from benchmarks.cache_write import LAYERS, TOKENS, time_cache_writes

    results["card"] = torch.cuda.get_device_name()
    for model, cache, tokens in product(options.models, options.caches, TOKENS):
        for record in time_cache_writes(LAYERS[model], cache, tokens, "cuda"):
            results["runs"].append({"model": model, "cache": cache} | record)
        save(results, options.out)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
