"""The parts of `attn-backend compare` that need no engine."""

import json
import math
import multiprocessing
import os
import time
from dataclasses import replace

import pytest

from attn_backend import cli
from attn_backend.commands import compare
from attn_backend.integrations.vllm.compare import CompareError, agreement
from attn_backend.integrations.vllm.compare.agreement import Answer, Difference
from attn_backend.integrations.vllm.compare.process import run_apart
from attn_backend.integrations.vllm.compare.prompts import Prompt, read
from attn_backend.integrations.vllm.compare.report import Figures, Report
from attn_backend.integrations.vllm.compare.workload import Room, Sizes, choose, shared_fraction

CHAT = [{"role": "user", "content": "Hi"}]
RECORDS = [{"prompt": "Café\u2028", "id": 7}, "Bare", {"prompt_token_ids": [0]}, {"messages": CHAT}]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "prompts.jsonl"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \n\n\t\n").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.encode("utf-16"),
    ],
    ids=["clean", "unended", "windows", "cr", "empty-lines", "joined", "utf-16"],
)
def test_a_file_gives_the_same_prompts_however_it_was_saved(file, data):
    file.write_bytes(data)
    assert [prompt.content for prompt in read(file)] == ["Café\u2028", "Bare", [0], CHAT]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"Once upon a time", "not JSON"),
        (b'{"prompt": "a"},', "not JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "a"}', "just one of"),
        (b'{"prompt": "a", "prompt_token_ids": [1]}', "just one of"),
        (b'["prompt"]', "just one of"),
        (b'{"prompt": ""}', "not be empty"),
        (b'{"prompt": 5}', "must be a string"),
        (b'{"prompt_token_ids": [1, -1]}', "token ids"),
        (b'{"prompt_token_ids": [true]}', "token ids"),
        (b'{"messages": [{"role": "user"}]}', '"content"'),
    ],
)
def test_a_bad_line_is_named_by_its_number(file, capsys, monkeypatch, line, cause):
    monkeypatch.setattr(compare, "vllm_obstacle", lambda **_: None)
    file.write_bytes(b'\xef\xbb\xbf"fine"\r\n\r\n' + line + b'\r\n"fine"')
    assert cli.main(["compare", "model", "--prompts", str(file)]) == 1
    out, err = capsys.readouterr()
    assert not out and f"{file}, line 3: " in err and cause in err


def test_a_missing_or_empty_file_is_refused(file):
    with pytest.raises(CompareError, match="a file that can be read"):
        read(file)
    file.write_text("\n")
    with pytest.raises(CompareError, match="holds no prompts"):
        read(file)


def test_a_prompt_that_the_model_cannot_take_is_named():
    with pytest.raises(CompareError, match="line 4: token 9 is beyond"):
        Prompt("line 4", "prompt_token_ids", [1, 9]).tokens(None, 9)
    with pytest.raises(CompareError, match="line 4: text needs a tokenizer"):
        Prompt("line 4", "prompt", "a").tokens(None, 9)


@pytest.mark.parametrize("flags", ["--output-len 1", "--repeats 0", "--prompts a --input-len 9"])
def test_sizes_that_cannot_be_honoured_are_refused(flags):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["compare", "model", *flags.split()])


USUAL = Sizes(32, 4096, 128)
ROOMY = Room(vocabulary=1000, request_tokens=8192, requests=256, cache_tokens=math.inf)


@pytest.mark.parametrize(
    ("room", "sizes"),
    [
        ({}, USUAL),
        ({"requests": 4}, (4, 4096, 128)),
        ({"request_tokens": 256}, (32, 192, 64)),
        ({"cache_tokens": 30_000}, (5, 4096, 128)),
        ({"cache_tokens": 8192}, (2, 2944, 128)),
    ],
)
def test_the_usual_workload_shrinks_to_fit(room, sizes):
    work = choose(Sizes(), USUAL, ROOMY._replace(**room), {})
    assert (len(work.separate), len(work.typical), work.output_len) == sizes
    assert shared_fraction(work.separate) < 0.01
    assert shared_fraction(work.shared) == pytest.approx(7 / 8, abs=0.01)


@pytest.mark.parametrize(
    ("asked", "own", "cause"),
    [
        (Sizes(batch_size=300), {}, "--max-num-seqs allows only 256"),
        (Sizes(batch_size=6), {}, "the cache has room for only 5"),
        (Sizes(batch_size=2), {"line 1": [1]}, "the file has only 1"),
        (Sizes(input_len=8100), {}, "8100 tokens and 128 more"),
        (Sizes(batch_size=1), {"line 1": [1], "line 2": [1] * 8100}, "line 2: its 8100"),
    ],
)
def test_a_size_that_was_asked_for_never_shrinks(asked, own, cause):
    with pytest.raises(CompareError, match=cause):
        choose(asked, USUAL, ROOMY._replace(cache_tokens=30_000), own)


def test_own_prompts_keep_the_prefix_that_they_share():
    prompts = [[1, 2, 3, 4], [9, 9], [1, 2, 5, 6]]
    work = choose(Sizes(), USUAL, ROOMY, dict(zip("abc", prompts, strict=True)))
    assert work.shared == work.separate == prompts
    assert shared_fraction(prompts) == 4 / 10


def answer(first_token=0, shift=0.0):
    """Nearly flat, which hides a fault from a measure that weighs tokens by probability."""
    listed = {first_token + rank: shift - 8 - rank / 20 for rank in range(agreement.LISTED)}
    return Answer([0], [listed])


def report(ours, cache="bfloat16", noise=0.0):
    stock = Figures(["FLASH_ATTN"], ["bfloat16"], 50.0, 1000.0, 1200.0, 4000)
    return Report(
        model="model",
        card="card",
        workload=choose(Sizes(2, 16, 2), USUAL, ROOMY, {}),
        prompts_in_file=0,
        stock=stock,
        ours=replace(stock, cache_formats=[cache], first_token_ms=40.0, decode_tokens_per_s=900.0),
        difference=agreement.difference([answer()] * len(ours), ours),
        noise=Difference(noise, noise, 1.0),
        notes=[],
    )


@pytest.mark.parametrize(
    ("found", "agrees"),
    [
        (report([answer(shift=0.05)]), True),
        (report([answer(shift=0.2)]), False),
        (report([answer(shift=0.2)], "fp8"), True),
        (report([answer(shift=0.2)], noise=0.1), True),
        (report([answer(first_token=100)], "fp8"), False),
        (report([answer()] * 63 + [answer(shift=1)]), False),
        (report([answer(), answer(shift=math.nan)]), False),
        (report([answer()], noise=math.inf), False),
    ],
    ids=["close", "far", "fp8", "noisy", "no-common-token", "one-request", "nan", "stock-nan"],
)
def test_the_verdict_follows_the_cache_format_and_stocks_own_noise(found, agrees):
    record = json.loads(found.as_json(), parse_constant=pytest.fail)
    assert record["agrees"] == ("FAILED" not in found.as_table()) == agrees


def test_a_gain_above_one_is_always_in_our_favour():
    rows = {line[:16]: line.split()[-3:] for line in report([answer()]).as_table().splitlines()}
    assert rows["Time to first to"] == ["50.0", "40.0", "1.25x"]
    assert rows["Decode, no share"] == ["1,000.0", "900.0", "0.90x"]


def _die(progress):
    progress("dying")
    os._exit(3)


def test_an_engine_that_dies_is_reported_with_its_log(tmp_path):
    steps = []
    with pytest.raises(CompareError, match=r"died with status 3; see .*engine\.log"):
        run_apart(_die, steps.append, tmp_path / "engine.log")
    assert steps == ["dying"]


def test_an_engine_ends_when_the_command_is_killed(tmp_path):
    context = multiprocessing.get_context("fork")
    heard, held = context.Pipe(duplex=False)

    def linger(progress):
        held.send("started")
        time.sleep(30)

    command = context.Process(target=run_apart, args=(linger, print, tmp_path / "engine.log"))
    command.start()
    held.close()
    assert heard.recv() == "started"
    command.kill()
    command.join()
    assert heard.poll(10), "the engine still holds its end of the pipe"
