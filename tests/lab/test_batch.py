import json
import random

import pytest

from proberoute.lab.batch import split_batch
from proberoute.probes.errors import ProberouteError
from proberoute.router.config import parse_config
from proberoute.router.router import Router
from tests.probes.planted import EASY, HARD, planted_probe

IMAGE = [{"type": "text", "text": EASY[0]}, {"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    planted_probe(folder := tmp_path_factory.mktemp("batch") / "probe")
    host = {"base_url": "http://127.0.0.1:1/v1", "api_key_env": "UNSET_KEY"}
    backends = [
        host | {"name": "cheap", "model": "small", "price": {"input": 1, "output": 2}, "drop": ["seed"]},
        host | {"name": "strong", "model": "big", "price": {"input": 10, "output": 20}},
    ]
    backends[1]["apis"] = ["chat", "responses"]
    return parse_config({"probe": folder, "backends": backends, "policy": {"threshold": 0.5}}, "test")


def line(name, content, url="/v1/chat/completions", **fields):
    body = {"model": "big", "messages": [{"role": "user", "content": content}]} | fields
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def split(config, folder, lines):
    texts = (each if isinstance(each, str) else json.dumps(each) for each in lines)
    (folder / "in").write_text("\n".join(texts))
    made = split_batch(folder / "in", config, "auto", folder / "out")
    files = {path.stem: path.read_bytes().splitlines() for path in (folder / "out").iterdir()}
    return made, {name: [*map(json.loads, rows)] for name, rows in files.items()}


def test_each_request_goes_once_and_whole_to_the_backend_that_the_router_picks(config, tmp_path):
    prompts = random.Random(0).choices([*EASY[:2], *HARD[:2]], k=70)
    lines = [line(str(at), prompt, user="\ud83d\u2028", big=2**70) for at, prompt in enumerate(prompts)]
    made, files = split(config, tmp_path, lines)
    router = Router.from_config(config)
    plans = {prompt: router.route(prompt) for prompt in set(prompts)}
    for name, model in (("cheap", "small"), ("strong", "big")):
        own = [each for each, prompt in zip(lines, prompts, strict=True) if plans[prompt].backend == name]
        assert files.pop(name) == [each | {"body": each["body"] | {"model": model}} for each in own]
    assert not files
    assert made.reference_cost_usd == pytest.approx(
        sum(plans[each].candidates[1].cost_usd for each in prompts)
    )
    assert f"({1 - made.cost_usd / made.reference_cost_usd:.0%}) on top" in "".join(made.describe(tmp_path))


def test_the_gateways_rules_hold_and_what_is_not_routed_is_copied(config, tmp_path):
    copied = [
        line("other", "hi", model="other"),
        line("embed", "hi", "/v1/embeddings"),
        line("bad", "", model=1),
    ]
    lines = [
        line("adapted", EASY[0], seed=1),
        line("image", IMAGE),
        line("pinned", EASY[0], model="strong"),
        line("responses", "", "/v1/responses", input=EASY[0], store=False),
        line("state", "", "/v1/responses", input=EASY[0], previous_response_id="resp_1"),
    ]
    _, files = split(config, tmp_path, lines + copied)
    assert files["cheap"] == [line("adapted", EASY[0], model="small")]
    assert [each["custom_id"] for each in files["strong"]] == ["image", "pinned", "responses", "state"]
    assert files["unrouted"] == copied


@pytest.mark.parametrize(
    "bad", ['{"custom_id": "b", ', "[]", line("a", "hi"), line("b", "hi", seed=float("nan"))]
)
def test_a_bad_line_is_named_and_no_file_is_written(config, tmp_path, bad):
    with pytest.raises(ProberouteError, match="line 3: "):
        split(config, tmp_path, [line("a", "hi"), "", bad])
    assert not list((tmp_path / "out").iterdir())
