"""`attn-backend serve`, through the `openai` client. It runs on the GPU if there is one."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from attn_backend import cli
from attn_backend.commands import serve
from attn_backend.kernels.selection import KERNEL_VARIABLE
from tests.cards import CARDS

transformers = pytest.importorskip("transformers")
openai = pytest.importorskip("openai")

import tokenizers  # noqa: E402

from tests.hugging_face import batches, small  # noqa: E402

pytestmark = [batches.needs_batching, pytest.mark.timeout(300)]

STEP_TOKENS = 8
CONTEXT = 8192
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def words(ids):
    return " ".join(f"w{each}" for each in ids)


def save(model, folder):
    """Each token is a word, and none ends an answer."""
    model.save_pretrained(folder)
    vocabulary = {words([each]): each for each in range(small.SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE)
    fast.save_pretrained(folder)
    return str(folder)


@contextmanager
def serving(saved, log, *more_flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--port {port} --max-model-len {CONTEXT} --enable-log-requests "
        f"--cb-num-blocks 400 --cb-max-batch-tokens {STEP_TOKENS}"
    )
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "attn_backend", "serve", *flags.split(), *more_flags, saved],
            stdout=output,
            stderr=output,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
    try:
        while "Uvicorn running" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="unused",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # no proxy
        ) as client:
            yield SimpleNamespace(client=client, model=saved, log=log)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """gpt-oss, for its sinks and windows."""
    return save(small.build("gpt_oss"), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(saved, tmp_path_factory):
    with serving(saved, tmp_path_factory.mktemp("server") / "log") as started:
        yield started


@pytest.fixture(scope="module")
def expected(saved):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved, attn_implementation="eager")

    def answer(prompt, tokens=12):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False)
        return words(ids[0, len(prompt) :].tolist())

    return answer


def chat(server, prompt, tokens=12, **options):
    messages = [{"role": "user", "content": words(prompt)}]
    return server.client.chat.completions.create(
        model=server.model, messages=messages, max_tokens=tokens, temperature=0, **options
    )


def answer(server, prompt):
    return chat(server, prompt).choices[0].message.content


def test_it_batches_on_our_kernels_and_listens_on_loopback(server, expected):
    prompt = batches.prompts()[0]
    assert answer(server, prompt) == expected(prompt)
    log = server.log.read_text()
    assert "Attention: attn_backend" in log and "37 prompt tokens, continuous batching" in log
    assert re.findall(r"running on http://(\S+):\d+", log) == ["127.0.0.1"]


def test_a_stream_gives_the_answer_in_pieces(server, expected):
    prompt = batches.prompts()[2]
    choices = [
        choice for chunk in chat(server, prompt, 30, stream=True) for choice in chunk.choices
    ]
    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    assert "".join(pieces) == expected(prompt, 30)
    assert len(pieces) > 1 and choices[-1].finish_reason == "length"


def test_concurrent_requests_get_their_own_answers(server, expected):
    prompts = batches.prompts()
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: answer(server, prompt), prompts))
    assert answers == list(map(expected, prompts))


def test_clients_that_disconnect_give_up_their_places(server, expected):
    """Their decodes fill every step, and on a CPU would go on for minutes."""
    prompt = batches.prompts()[4]
    streams = [chat(server, [5 + n], CONTEXT - 1, stream=True) for n in range(STEP_TOKENS)]
    for stream in streams:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(answer, server, prompt)
        was_waiting = not wait([waiting], timeout=0.5).done
        for stream in streams:
            stream.close()
        assert waiting.result() == expected(prompt) and was_waiting


def test_a_bad_request_gets_the_cause_and_harms_no_other(server, expected):
    for prompt, extra, status, cause in [
        ([5] * CONTEXT, {}, 400, f"at most {CONTEXT}"),
        ([5], {"colour": "red"}, 422, "colour"),
        ([5], {"model": "another"}, 400, "pinned"),
    ]:
        with pytest.raises(openai.APIStatusError) as refusal:
            chat(server, prompt, extra_body=extra)
        assert refusal.value.status_code == status and cause in refusal.value.response.text
    assert answer(server, [7]) == expected([7])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "name the model"),
        (["model", "--attn-implementation", "sdpa"], "runs on attn_backend"),
        (["model", "--compile"], "--no-continuous-batching"),
        (["model", "--prot", "1"], "No such option"),
    ],
)
def test_wrong_flags_are_refused(flags, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["serve", *flags])
    assert cause in capsys.readouterr().err


def test_a_missing_package_is_named(monkeypatch, capsys):
    monkeypatch.setattr(serve, "version", lambda package: None if package == "uvicorn" else "1")
    assert cli.main(["serve", "model"]) == 1
    assert 'needs uvicorn: run pip install ".[serve]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "given", "dtype", "switch", "hub_kernels"),
    [
        ((6, 1), "auto", torch.float16, None, False),
        ((7, 0), "bfloat16", torch.bfloat16, "1", True),
        ((8, 0), "auto", torch.float32, None, True),
    ],
)
def test_an_old_card_gets_float16_and_no_hub_kernels_unless_told(
    capability, given, dtype, switch, hub_kernels, saved, monkeypatch
):
    pytest.importorskip("kernels")
    from attn_backend.integrations.transformers import server

    card = replace(CARDS["sm_60"], capability=capability)
    monkeypatch.setattr(server, "describe", lambda device: card)
    with mock.patch.dict(os.environ, USE_HUB_KERNELS=switch or ""):
        if switch is None:
            del os.environ["USE_HUB_KERNELS"]
        model, _ = server.Loader(device="cpu", dtype=given).load_model_and_processor(saved)
    assert (model.dtype, model.use_kernels) == (dtype, hub_kernels)
    assert model.config._attn_implementation == "attn_backend"


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.cuda is None, reason="needs an NVIDIA card")
def test_a_float16_llama_is_served_by_the_pascal_kernels(tmp_path, monkeypatch):
    """Unlike gpt-oss in float32, it runs under CUDA graphs, and its decodes get a block table."""
    monkeypatch.setenv(KERNEL_VARIABLE, "pascal")
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # As the server does on a Pascal card.
    model, prompts = small.build("llama"), batches.prompts()
    model.config.max_position_embeddings = CONTEXT
    with serving(save(model, tmp_path), tmp_path / "log", "--dtype", "float16") as server:
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = list(pool.map(lambda prompt: answer(server, prompt), prompts))
        assert "without CUDA graphs" not in server.log.read_text()
    # `small.build` sets softmax scales that a checkpoint does not keep.
    model = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    for prompt, text in zip(prompts, answers, strict=True):
        tokens = [int(word[1:]) for word in text.split()]
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        # Rounding may choose another of two tokens that are nearly level.
        assert (logits.amax(-1) - logits[range(12), tokens]).max() < 0.15
