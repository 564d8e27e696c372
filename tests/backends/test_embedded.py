"""The smaller embedded model, through the real SDK."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import psutil
import pytest

from proberoute.backends.embedded import CHEAP_MODEL, REVISIONS, launch, model
from proberoute.probes.checkpoint import download
from proberoute.probes.engines import int8_decoder
from proberoute.probes.errors import ProberouteError
from tests.probes.tiny import CONVERSATIONS, from_transformers

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Write a very long story."}]


@pytest.fixture(scope="module")
def client():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        with launch.embedded_models([CHEAP_MODEL]) as base_url:
            yield openai.OpenAI(base_url=base_url, api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def chat_model():
    return model.ChatModel(download(CHEAP_MODEL, REVISIONS[CHEAP_MODEL]))


def ask(client, messages=FRANCE, **params):
    return client.chat.completions.create(model=CHEAP_MODEL, messages=messages, **params)


def test_logprobs_name_each_token_and_its_likeliest_rivals(client):
    choice = ask(client, max_tokens=2, logprobs=True, top_logprobs=3).choices[0]
    assert "".join(step.token for step in choice.logprobs.content) == choice.message.content
    for step in choice.logprobs.content:
        best, _, third = step.top_logprobs
        assert (best.token, best.logprob) == (step.token, step.logprob) and third.logprob < best.logprob < 0


def test_a_stream_and_a_plain_reply_agree(client):
    reply = ask(client)
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True})
    assert reply.choices[0].message.content == "The capital of France is Paris."
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of France is Paris."
    )
    assert reply.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert reply.usage == last.usage
    assert reply.usage.completion_tokens == 8
    assert [one.id for one in client.models.list()] == [CHEAP_MODEL]


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [({"max_completion_tokens": 2}, "The capital", "length"), ({"stop": "tal of F"}, "The capi", "stop")],
)
def test_an_answer_ends_at_its_limit_or_stop_string(client, params, text, reason):
    choices = [chunk.choices[0] for chunk in ask(client, stream=True, **params)]
    assert ("".join(one.delta.content or "" for one in choices), choices[-1].finish_reason) == (text, reason)


def test_sampling_varies_with_the_seed_alone(client):
    def sample(seed):
        return ask(client, STORY, temperature=1.5, seed=seed, max_tokens=5).choices[0].message.content

    with ThreadPoolExecutor() as pool:
        first, again, other = pool.map(sample, [1, 1, 2])
    assert first == again != other


@pytest.mark.parametrize(
    ("change", "status", "code"),
    [
        ({"model": "gpt-5"}, 404, "model_not_found"),
        ({"messages": []}, 400, "invalid_request"),
        ({"temperature": -1}, 400, "invalid_request"),
        ({"tools": [{"type": "function"}]}, 400, "invalid_request"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "invalid_request"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "word " * 300_000}]}, 400, "context_length_exceeded"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_shape(client, change, status, code):
    with pytest.raises(openai.APIStatusError) as raised:
        client.chat.completions.create(**{"model": CHEAP_MODEL, "messages": FRANCE} | change)
    assert (raised.value.status_code, raised.value.code) == (status, code)
    assert raised.value.type == ("not_found_error" if status == 404 else "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
def test_generation_stops_when_the_client_leaves(client, stream):
    (child,) = (one for one in psutil.Process().children() if "embedded.child" in " ".join(one.cmdline()))
    endless = [{"role": "user", "content": "Repeat after me: " + "la " * 20}]
    body = {"model": CHEAP_MODEL, "messages": endless, "max_tokens": 4000, "stream": stream}

    async def leave_early():
        async with httpx.AsyncClient(trust_env=False) as http, asyncio.timeout(0.7):
            await http.post(f"{client.base_url}chat/completions", json=body)

    with pytest.raises(TimeoutError):
        asyncio.run(leave_early())
    ask(client, max_tokens=1)
    time.sleep(0.2)
    assert child.cpu_percent(interval=0.3) < 15


def test_packed_generation_matches_transformers_whatever_shares_the_batch(chat_model, monkeypatch):
    monkeypatch.setattr(model, "PROMPT_TOKENS_A_STEP", 16)
    monkeypatch.setattr(int8_decoder, "_SPARE_TOKENS", 2)
    recorded, sizes = from_transformers("answers"), []
    generations = [model.Generation(chat_model.render(one), top_logprobs=0) for one in CONVERSATIONS]
    assert [one.tokens for one in generations] == [one["prompt"] for one in recorded]
    step = chat_model.step
    monkeypatch.setattr(chat_model, "step", lambda batch: sizes.append(len(batch)) or step(batch))

    async def generate_together():
        with ThreadPoolExecutor(1) as thread:
            shared = model.Batcher(chat_model, thread)

            async def answer(generation, expected):
                return [token async for token in shared.tokens(generation, len(expected["answer"]))]

            return await asyncio.gather(*map(answer, generations, recorded))

    assert asyncio.run(generate_together()) == [one["answer"] for one in recorded]
    assert (sizes[0], sizes[-1] < 3) == (3, True)
    for generation, expected in zip(generations, recorded, strict=True):
        assert [step[0][1] for step in generation.logprobs] == pytest.approx(expected["logprobs"], abs=0.4)

    alone = model.Generation(list(generations[-1].prompt), top_logprobs=0)
    while len(alone.tokens) < len(generations[-1].tokens):
        step([alone])
    assert alone.logprobs == generations[-1].logprobs


def test_the_models_are_started_again_at_the_same_address_when_their_process_dies(client):
    (child,) = [each for each in psutil.Process().children() if "embedded.child" in " ".join(each.cmdline())]
    child.kill()
    assert "Paris" in ask(client.with_options(max_retries=2)).choices[0].message.content
    assert not child.is_running()


def test_the_models_do_not_outlive_a_killed_parent():
    script = (
        f"from proberoute.backends.embedded.launch import *\nwith embedded_models([{CHEAP_MODEL!r}]): input()"
    )
    with psutil.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        while not parent.children() and parent.poll() is None:
            time.sleep(0.05)
        (child,) = parent.children()
        parent.kill()
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_no_network_and_no_cache_is_one_clear_error(tmp_path):
    script = "from proberoute.backends.embedded.launch import *\nembedded_models().__enter__()"
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    errors = subprocess.run(
        [sys.executable, "-c", script], env=offline, capture_output=True, text=True
    ).stderr
    assert errors.splitlines()[-1].startswith("proberoute.probes.errors.")
    assert f"cannot download {CHEAP_MODEL}" in errors


def test_a_damaged_download_is_one_clear_error(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ProberouteError, match="does not load"):
        model.ChatModel(tmp_path)


def test_samples_of_one_prompt_read_it_once_and_answer_as_if_alone(chat_model):
    prompt = chat_model.render(FRANCE)
    first, second = (model.Generation(list(prompt)) for _ in range(2))
    assert (chat_model.step([first, second]), second.cache.tokens) == ([], 0)
    for _ in range(2):
        assert chat_model.step([first, second]) == [first, second]
    assert first.tokens == second.tokens
    assert chat_model.tokenizer.decode(second.tokens[len(prompt) :]) == "The capital"


@pytest.mark.parametrize(("top_p", "shares"), [(1, [0.2, 0, 0.5, 0.3]), (0.6, [0, 0, 0.625, 0.375])])
def test_tokens_are_drawn_by_their_chances(top_p, shares):
    generation = model.Generation([], 1, top_p, np.random.default_rng(0))
    drawn = [model._pick_token(np.log([0.2, 1e-99, 0.5, 0.3]), generation) for _ in range(2000)]
    assert [drawn.count(token) / 2000 for token in range(4)] == pytest.approx(shares, abs=0.03)
