import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from proberoute.probes import encoder as encoder_module
from proberoute.probes.checkpoint import DEFAULT_ENCODER, find_checkpoint
from proberoute.probes.engines.vllm import EncoderServer, VllmEngine
from proberoute.probes.errors import ConfigError, EncoderError, EncoderUnavailableError
from proberoute.probes.folder import load_probe, save_probe
from proberoute.router.config import encoder_server, parse_config
from proberoute.router.router import Router
from tests.server.mock_backend import HANG, answer, drop_connection, failure
from tests.server.rig import PRICES, closed_port_url, route_of
from tests.vllm.recordings import TEXTS, pooling_files, states, two_layer_probe

WIDTH = 576


@pytest.fixture
def probe(probe_folder, recorded):
    return load_probe(probe_folder, EncoderServer(recorded.url, timeout_s=10))


def known_reply(change):
    """vLLM's states for the known prompt, as (tokens, layers, width), after a change."""
    tokens = np.frombuffer(pooling_files(1)[1].read_bytes(), "<f2").reshape(-1, 2, WIDTH)
    return states(change(tokens).astype("<f2").tobytes())


def settings(folder, **encoder):
    backends = [
        {"name": name, "base_url": closed_port_url(), "model": name, "price": price}
        for name, price in PRICES.items()
    ]
    return {"probe": str(folder), "encoder": encoder, "backends": backends, "policy": {"threshold": 0.5}}


def test_vllms_states_give_the_local_predictions_in_one_call_a_batch(probe, recorded):
    local = two_layer_probe().predict(TEXTS)
    for _ in range(2):
        remote = probe.predict(TEXTS)
        np.testing.assert_allclose(remote.p_success, local.p_success, atol=0.01)
        np.testing.assert_allclose(remote.output_tokens, local.output_tokens, rtol=0.05)
        assert remote.familiar.all()
    assert [len(seen.body["input"]) for seen in recorded.seen] == [1, 2, 2]


@pytest.mark.parametrize("seed", range(5))
def test_each_prompt_gets_its_own_tokens_at_the_deepest_layers(recorded, seed):
    chance = random.Random(seed)
    exported = chance.randint(1, 3)
    wanted = chance.randint(1, exported)
    batch = [chance.choices(range(100), k=chance.randint(1, 9)) for _ in range(chance.randint(1, 6))]
    sent = [np.add.outer(np.add.outer(ids, 100 * np.arange(exported)), [0, 0.5]) for ids in batch]
    recorded.will(states(np.concatenate(sent).astype("<f2").tobytes()))
    received = VllmEngine(EncoderServer(recorded.url, 10), wanted, width=2).run(batch)
    for ours, theirs in zip(received, sent, strict=True):
        np.testing.assert_array_equal(ours, theirs[:, -wanted:].swapaxes(0, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tokens: tokens[:, [0, 0]], "does not give layer 1 and layer 2"),  # one layer short
        (lambda tokens: tokens * np.linspace(0.5, 2, WIDTH), "does not give"),  # a norm with its weights
        (lambda tokens: tokens[..., ::-1], "does not give"),
        (lambda tokens: tokens * 0, "does not give"),
        (lambda tokens: tokens[:, 1], "576 numbers a token, where 1152 are needed"),
        (lambda tokens: tokens[1:], "numbers a token"),
        (lambda tokens: tokens * np.nan, "overflowed"),
    ],
)
def test_a_wrong_encoder_is_refused_and_gets_no_prompt(probe, recorded, change, message):
    recorded.will(known_reply(change))
    with pytest.raises(EncoderError, match=message) as raised:
        probe.predict(TEXTS)
    assert not isinstance(raised.value, EncoderUnavailableError)
    assert len(recorded.seen) == 1


def test_a_local_encoder_is_checked_too():
    other_depth = two_layer_probe().card.encoder.model_copy(update={"layers": (1, 3)})
    probe = replace(
        two_layer_probe(), card=two_layer_probe().card.model_copy(update={"encoder": other_depth})
    )
    with pytest.raises(EncoderError, match="does not give layer 1 and layer 3"):
        probe.predict(TEXTS)


@pytest.mark.parametrize(
    ("reply", "kind", "message"),
    [
        (failure(500, "token 4093"), EncoderUnavailableError, "answered 500"),
        (failure(429), EncoderUnavailableError, "answered 429"),
        (drop_connection, EncoderUnavailableError, "no answer"),
        (failure(401), EncoderError, "key is missing or wrong"),
        (failure(404, "token 4093"), EncoderError, "--runner pooling"),
        (answer({"data": []}), EncoderError, "no hidden states"),
    ],
)
def test_after_a_failure_the_server_is_checked_again(probe, recorded, reply, kind, message):
    probe.predict(TEXTS)
    recorded.will(reply, known_reply(np.negative))
    with pytest.raises(kind, match=message) as raised:
        probe.predict(TEXTS)
    assert "token 4093" not in str(raised.value)
    with pytest.raises(EncoderError, match="does not give"):
        probe.predict(TEXTS)
    assert probe.predict(TEXTS).familiar.all()


def test_a_model_swapped_without_a_failure_is_caught_within_a_minute(probe, recorded, monkeypatch):
    probe.predict(TEXTS)
    later = encoder_module.monotonic() + 61
    monkeypatch.setattr(encoder_module, "monotonic", lambda: later)
    recorded.will(known_reply(np.negative))
    with pytest.raises(EncoderError, match="does not give"):
        probe.predict(TEXTS)


def test_a_silent_server_times_out(probe_folder, recorded):
    recorded.will(answer(b"", after=HANG))
    config = settings(probe_folder, base_url=recorded.url) | {"limits": {"encoder_timeout_s": 0.05}}
    with pytest.raises(EncoderUnavailableError, match=r"Timeout, with a time-out of 0\.05 s"):
        Router.from_config(parse_config(config, "test")).route(TEXTS[0])


def test_the_gateway_pays_for_the_reference_while_the_encoder_fails(start, probe, recorded):
    rig = start(predict=lambda texts, _: probe.predict(TEXTS).take([TEXTS.index(text) for text in texts]))
    rig.ask(TEXTS[1])
    recorded.will(failure(503))
    assert route_of(rig.ask(TEXTS[0])) == ("strong", "encoder_error")
    assert route_of(rig.ask(TEXTS[0])) == ("cheap", "routed")


def test_the_key_comes_from_the_environment_and_no_proxy_sees_a_prompt(probe_folder, recorded, monkeypatch):
    config = parse_config(settings(probe_folder, base_url=recorded.url, api_key_env="ENCODER_KEY"), "test")
    with pytest.raises(ConfigError, match="the encoder needs its key: set ENCODER_KEY"):
        Router.from_config(config)
    monkeypatch.setenv("ENCODER_KEY", "secret")
    monkeypatch.setenv("http_proxy", closed_port_url())
    monkeypatch.setenv("no_proxy", "")
    probe = Router.from_config(config).probe
    probe.predict(TEXTS)
    assert recorded.seen[0].headers["authorization"] == "Bearer secret"
    assert "secret" not in repr(probe.server)


@pytest.mark.parametrize(
    "url", ["", "localhost:8100", "http://user:secret@localhost", "http://localhost:port"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(ConfigError, match="--encoder-url") as raised:
        encoder_server(url)
    assert "secret" not in str(raised.value)


def test_the_tokenizer_is_all_that_is_loaded(recorded, tmp_path):
    source = find_checkpoint(DEFAULT_ENCODER).folder
    snapshot = tmp_path / "hub" / source.relative_to(source.parents[2])
    snapshot.mkdir(parents=True)
    shutil.copy(source / "tokenizer.json", snapshot)
    save_probe(two_layer_probe(), tmp_path / "probe")
    (tmp_path / "router.yaml").write_text(json.dumps(settings("probe", base_url=recorded.url)))
    code = (
        "import sys; from proberoute.router.router import Router; "
        f"Router.from_config('router.yaml').probe.predict({TEXTS}); "
        "assert not {'torch', 'transformers', 'onnxruntime'} & set(sys.modules)"
    )
    environment = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
