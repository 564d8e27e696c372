"""Named keys: their routes, caps and rates, and what a reload does to them."""

import random

import pytest

from proberoute.engine import logs
from proberoute.probes.errors import ConfigError
from proberoute.server import gate
from proberoute.server.gate import Rates, SharedRates
from tests.server import replies
from tests.server.mock_backend import answer
from tests.server.rig import EASY, HARD, request_body, route_of
from tests.server.test_routes import setup_of, taken

BOT, ADMIN = {"x-api-key": "bot-secret"}, {"x-api-key": "admin"}
SPARE = {"head": "strong", "price": {"input": 30, "output": 60}}
ROUTES = {"support": {"backends": ["cheap", "strong"]}, "coding": {"models": ["opus-*"]}}


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "key").write_text("bot-secret\n")
    return tmp_path / "key"


@pytest.fixture
def tied(start, key_file):
    keys = {"bot": {"key_file": key_file, "route": "support"}}
    return start(spare=SPARE, passthrough="strong", routes=ROUTES, keys=["admin"], named_keys=keys)


def status(rig, secret):
    return rig.ask(HARD, headers={"x-api-key": secret}).status_code


def test_a_tied_key_is_routed_in_its_route_whatever_model_it_asks_for(tied):
    for model in ("auto", "support", "opus-4", "some-other-model"):
        reply = tied.ask(EASY, headers=BOT, model=model)
        assert taken(reply) == ("support", "cheap", "routed")
        record = tied.record(reply, headers=BOT)
        assert (record["key_name"], record["requested_model"]) == ("bot", model)
    assert taken(tied.ask(EASY, headers=BOT, model="strong")) == ("support", "strong", "pinned")
    assert b'"client":"bot"' in b"".join(logs._lines)


def test_a_tied_key_cannot_leave_its_route(tied):
    upload = {"files": {"file": b"sound"}, "data": {"model": "whisper-1"}}
    refused = [
        *(tied.ask(headers=BOT, model=model) for model in ("coding", "spare")),
        *(tied.post("/embeddings", json={"model": name}, headers=BOT) for name in ("spare", "embedder")),
        tied.post("/moderations", json={"input": "hi"}, headers=BOT),
        tied.post("/audio/transcriptions", headers=BOT, **upload),
        tied.post("/messages/count_tokens", json=request_body(model="spare"), headers=BOT),
        tied.get("/v1/models/spare", headers=BOT),
        tied.get("/metrics", headers=BOT | {"x-forwarded-for": "10.0.0.1"}),
    ]
    assert [reply.status_code for reply in refused] == [403] * len(refused)
    assert not (tied.cheap.seen or tied.strong.seen or tied.spare.seen)
    listed = [model["id"] for model in tied.get("/v1/models", headers=BOT).json()["data"]]
    assert listed == ["auto", "support", "cheap", "strong", "strong-model"]
    assert route_of(tied.ask(headers=ADMIN, model="some-other-model")) == ("strong", "passthrough")


def test_a_route_that_sets_passthrough_lets_its_keys_use_it(start, key_file):
    keys = {"bot": {"key_file": key_file, "route": "support"}}
    rig = start(routes={"support": {"passthrough": "cheap"}}, named_keys=keys)
    assert route_of(rig.post("/embeddings", json={"model": "embedder"}, headers=BOT)) == (
        "cheap",
        "passthrough",
    )


def test_state_from_before_a_key_was_tied_does_not_lead_it_out(start, key_file):
    key = {"key_file": key_file}
    rig = start(spare=SPARE, named_keys={"bot": key})
    rig.spare.will(answer(replies.response()))
    rig.ask(path="/responses", headers=BOT, model="spare")
    rig.reload(spare=SPARE, routes=ROUTES, named_keys={"bot": key | {"route": "support"}})
    assert rig.ask(path="/responses", headers=BOT, previous_response_id="resp_1").status_code == 400
    assert rig.get("/v1/responses/resp_1", headers=BOT).status_code == 403
    assert len(rig.spare.seen) == 1


def test_a_tied_key_may_tighten_its_limit_but_not_loosen_it(start, key_file):
    keys = {"bot": {"key_file": key_file, "route": "auto"}}
    rig = start(policy={"max_quality_loss": 0.02}, loss_header={"max": 0.1}, keys=["admin"], named_keys=keys)
    asked = [(BOT, "0.01"), (BOT, "0.05"), (ADMIN, "0.05")]
    answers = [rig.ask(headers=key | {"x-proberoute-max-quality-loss": limit}) for key, limit in asked]
    assert [each.status_code for each in answers] == [200, 400, 200]


def test_a_rotated_key_keeps_its_names_spend(start, key_file):
    keys = {"bot": {"key_file": key_file, "caps": {"day_usd": 1e-6}}}
    rig = start(named_keys=keys)
    assert status(rig, "bot-secret") == 200
    key_file.write_text("new\nnewer\n")
    rig.reload(named_keys=keys)
    assert [status(rig, secret) for secret in ("bot-secret", "new", "newer")] == [401, 429, 429]
    assert rig.metric("cap_spent_usd", scope="bot") > 0


@pytest.mark.parametrize("how", ["emptied", "deleted", "unlisted"])
def test_revoking_the_last_key_does_not_open_the_gateway(start, key_file, how):
    keys = {"bot": {"key_file": key_file}}
    rig = start(named_keys=keys)
    key_file.write_text("") if how == "emptied" else key_file.unlink()
    rig.reload(named_keys={} if how == "unlisted" else keys)
    assert (status(rig, "bot-secret"), rig.ask().status_code) == (401, 401)


def test_a_keys_rate_is_its_own_and_outlives_a_reload(start, key_file):
    keys = {"bot": {"key_file": key_file, "requests_per_minute": 2}}
    rig = start(keys=["admin"], named_keys=keys)
    assert [status(rig, "bot-secret") for _ in range(3)] == [200, 200, 429]
    rig.reload(named_keys=keys)
    assert (status(rig, "bot-secret"), status(rig, "admin")) == (429, 200)


def test_workers_together_admit_what_one_process_would(tmp_path, monkeypatch):
    chance, now = random.Random(0), 1000.0
    monkeypatch.setattr(gate, "monotonic", lambda: now)
    alone, workers = Rates(), [SharedRates(tmp_path / "rates") for _ in range(3)]
    limits, admitted = {"": 1, "a" * 64: 7, "b" * 64: 30}, dict.fromkeys(["", "a" * 64, "b" * 64], 0)
    for _ in range(3000):
        now, client = now + chance.expovariate(10), chance.choice(list(limits))
        wait_s = chance.choice(workers).take(client, limits[client])
        assert wait_s == alone.take(client, limits[client])
        admitted[client] += not wait_s
    for client, per_minute in limits.items():
        assert admitted[client] == pytest.approx(per_minute * (1 + (now - 1000) / 60), abs=2)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"a": {}}, "either key_env or key_file"),
        ({"a": {"key_env": "UNSET_KEY"}}, "keys.a needs its key: set UNSET_KEY"),
        ({"a": {"key_file": "sk-pasted"}}, "keys.a: cannot read its key_file: No such file or directory$"),
        ({"a": {"key_file": __file__}}, "must hold only keys"),
        ({"a": {"key_env": "A_KEY", "route": "nope"}}, "no route is named 'nope'"),
        ({"a": {"key_env": "A_KEY"}, "b": {"key_env": "A_KEY"}}, "a and b are the same key"),
    ],
)
def test_a_bad_key_is_refused_by_name(keys, problem, monkeypatch):
    monkeypatch.setenv("A_KEY", "secret")
    with pytest.raises(ConfigError, match=problem):
        setup_of(keys=keys)


def test_a_worker_whose_disk_is_full_counts_alone(tmp_path, monkeypatch):
    def pwrite(*_):
        raise OSError("No space left on device")

    rates = SharedRates(tmp_path / "rates")
    monkeypatch.setattr("os.pwrite", pwrite)
    assert [rates.take("client", 2) > 0 for _ in range(3)] == [False, False, True]
