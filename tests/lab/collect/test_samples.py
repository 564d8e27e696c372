import itertools
import json

import pytest

from proberoute.lab.collect.collector import error_type
from proberoute.probes.errors import ConfigError
from proberoute.probes.folder import save_probe
from tests.lab.collect.rig import CALL_USD, error, judged
from tests.probes.planted_picks import SURE, UNSURE, with_planted_answer_head

VOTE = {"name": "vote", "samples": {"of": "cheap", "count": 3}}


def with_vote(rig, **changes):
    settings = json.loads((rig.folder / "router.yaml").read_text())
    settings["backends"].append(VOTE | changes)
    (rig.folder / "router.yaml").write_text(json.dumps(settings))


def in_turn(*replies):
    replies = itertools.cycle(replies)
    return lambda _: next(replies)


@pytest.mark.parametrize(
    ("samples", "wrong", "expected"),
    [
        (5, [], "always_right"),
        (5, ["7", "7"], "sometimes_wrong"),
        (5, ["7", "8", "9"], "sometimes_wrong"),
        (2, ["7"], "sometimes_wrong"),
        (5, ["7", "7", "7"], "consistently_wrong"),
        (5, ["6", "7", "8", "9"], "scattered"),
        (5, ["7", "7", "8", "8", "9"], "scattered"),
        (5, [None] * 5, "scattered"),
    ],
)
def test_error_types(samples, wrong, expected):
    assert error_type(samples, wrong) == expected


def test_one_wrong_answer_in_other_words_is_consistent(rig):
    rig.write([{"prompt": "What is the capital of Illinois?", "reference": "Springfield"}])
    answer = in_turn("Chicago.", "Springfield", "The capital of Illinois is Chicago, a big city.")
    rig.reply = lambda body: "VERDICT: INCORRECT" if judged(body) else answer(body)
    row = rig.collect(samples=3, backends=("cheap",), concurrency=1).row(0, named=True)
    assert (row["error_type"], row["maj_at_k"]) == ("consistently_wrong", 0)
    assert (row["response"], row["response_score"], row["score"]) == ("Chicago.", 0, pytest.approx(1 / 3))


def test_a_missing_sample_leaves_no_type_and_the_response_is_a_graded_one(rig):
    rig.write_sums(1)
    rig.reply = in_turn(error(400), "4", "5")
    row = rig.collect(samples=3, backends=("cheap",), concurrency=1).row(0, named=True)
    assert (row["error_type"], row["response"], row["response_score"]) == (None, "4", 1)


def test_a_vote_is_collected_and_estimated_as_its_calls(rig, capsys):
    with_vote(rig)
    rig.write_sums(1)
    rig.reply = in_turn("5", "It is 4.", "2 + 2 = 4")
    row = rig.collect(backends=("vote",), concurrency=1).row(0, named=True)
    assert (row["model"], row["score"], row["response"]) == ("vote", 1, "It is 4.")
    assert (row["samples_of"], row["samples_count"], row["samples_pick"]) == ("cheap", 3, "majority")
    assert (row["input_tokens"], row["cost_usd"]) == (300, pytest.approx(3 * CALL_USD["cheap"]))
    assert [call["temperature"] for call in rig.calls] == [0.7] * 3
    assert capsys.readouterr().out.splitlines()[2].split()[:3] == ["vote", "0", "3"]


def test_a_vote_reuses_the_samples_of_its_base(rig):
    with_vote(rig)
    rig.write_sums(2)
    rig.run(samples=3, temperature=1, backends=("cheap",))
    assert rig.scores(temperature=1, backends=("cheap", "vote")) == {"cheap": [1, 1], "vote": [1, 1]}
    assert len(rig.calls) == 6


def test_the_cap_counts_every_call_and_a_part_of_a_vote_is_no_label(rig):
    with_vote(rig)
    rig.write_sums(2)
    scores = rig.scores(backends=("vote",), max_cost_usd=3.5 * CALL_USD["cheap"], concurrency=1)
    assert (len(rig.calls), set(scores["vote"])) == (4, {1, None})
    assert rig.scores(backends=("vote",)) == {"vote": [1, 1]}
    assert len(rig.calls) == 6


def test_the_answer_head_picks_once_a_probe_has_one(rig):
    by_head = {"of": "cheap", "count": 3, "pick": "answer_head"}
    rig.write_sums(1)
    rig.reply = in_turn(UNSURE, SURE, UNSURE)
    with_vote(rig, samples=by_head)
    with pytest.raises(ConfigError, match="run `train --answers`"):
        rig.run()
    assert not rig.calls
    save_probe(with_planted_answer_head(), rig.folder / "probe")
    rig.configure(probe="probe")
    with_vote(rig, samples=by_head)
    assert rig.collect(backends=("vote",)).select("response", "score").rows() == [(SURE, 1)]
