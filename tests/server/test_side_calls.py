import httpx
import pytest

from tests.server.mock_backend import DIE, answer, failure, stream
from tests.server.rig import EASY, user


@pytest.fixture
def rig(start):
    return start(passthrough="strong", reference="strong", cheap={"params": {"seed": 1}})


def test_embeddings_pass_through_and_are_priced(rig):
    rig.strong.will(
        answer({"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 1000, "total_tokens": 1000}})
    )
    assert rig.openai.embeddings.create(model="text-embedding-3-small", input="hi").data[0].embedding == [0.5]
    assert rig.strong.seen[0].body["model"] == "text-embedding-3-small"
    assert rig.metric("cost_usd_total") == pytest.approx(1000 * 0.02e-6)
    assert rig.metric("net_saving_usd") == 0


def test_another_models_call_needs_a_passthrough_backend(start):
    assert start().post("/embeddings", json={"model": "text-embedding-3-small"}).status_code == 404


def test_moderations_need_no_model(rig):
    rig.openai.moderations.create(input="hi")
    assert (rig.strong.seen[0].path, rig.strong.seen[0].body) == ("/moderations", {"input": "hi"})


def test_audio_goes_both_ways_as_bytes(rig):
    sound = bytes(range(256)) * 1000
    rig.strong.will(answer({"text": "Hello"}), answer(sound, headers={"content-type": "audio/mpeg"}))
    assert rig.openai.audio.transcriptions.create(model="whisper-1", file=("a.wav", sound)).text == "Hello"
    upload = rig.strong.seen[0]
    assert sound in upload.raw
    assert upload.headers["content-type"].partition("boundary=")[2].encode() in upload.raw
    assert rig.openai.audio.speech.create(model="tts-1", voice="alloy", input="hi").content == sound
    assert rig.metric("cost_usd_total", basis="estimated") == pytest.approx(17 * 0.006 / 60 + 2 * 15e-6)


def test_tokens_are_counted_by_the_reference_or_the_named_backend(rig):
    rig.anthropic.messages.count_tokens(model="auto", messages=[user(EASY)])
    rig.anthropic.messages.count_tokens(model="cheap", messages=[user(EASY)])
    assert rig.strong.seen[0].body == {"model": "strong-model", "messages": [user(EASY)]}
    assert rig.cheap.seen[0].body == {"model": "cheap-model", "messages": [user(EASY)]}


def test_a_stored_response_is_fetched_from_its_maker_and_not_billed_again(rig):
    made = rig.openai.responses.create(model="cheap", input=EASY)
    spent = rig.metric("cost_usd_total")
    rig.cheap.will(answer(made.to_dict()))
    assert rig.openai.responses.retrieve(made.id).output_text == "cheap"
    rig.openai.responses.input_items.list(made.id, limit=5)
    rig.openai.responses.cancel(made.id)
    rig.openai.responses.delete(made.id)
    assert [(seen.method, seen.path, seen.query) for seen in rig.cheap.seen[1:]] == [
        ("GET", "/responses/resp_1", {}),
        ("GET", "/responses/resp_1/input_items", {"limit": "5"}),
        ("POST", "/responses/resp_1/cancel", {}),
        ("DELETE", "/responses/resp_1", {}),
    ]
    assert (rig.strong.seen, rig.metric("cost_usd_total")) == ([], spent)


def test_a_backends_error_is_relayed_and_a_broken_reply_stays_broken(rig):
    rig.strong.will(failure(429), stream(b"some audio", DIE))
    assert rig.post("/moderations", json={}).status_code == 429
    with pytest.raises(httpx.RemoteProtocolError):
        rig.post("/audio/speech", json={"model": "tts-1"})


@pytest.mark.parametrize(
    "path", ["/files", "/fine_tuning/jobs", "/responses/..%2Ffiles", "/embeddings/%2E%2E/files"]
)
def test_nothing_else_is_let_through(rig, path):
    assert rig.post(path, json={}).status_code == rig.get("/v1" + path).status_code == 404
    assert not rig.cheap.seen + rig.strong.seen
