import itertools
import json

import pytest

from proberoute.lab.collect.collector import majority_is_right
from proberoute.lab.grading import Grade
from proberoute.lab.prices import prices_of
from proberoute.lab.tables import read_prompts, read_results
from proberoute.probes.errors import ProberouteError
from proberoute.router.prices import Price
from tests.lab.collect.rig import CALL_USD, question
from tests.server.replies import completion, tool_call


def test_each_prompt_and_head_gets_a_graded_row(rig):
    rig.configure(cheap={"head": "small"})
    rig.write([{"id": "a", "prompt": "2 + 2?", "reference": 4, "split": "Test", "level": 2, "team": "red"}])
    rig.reply = lambda body: "It is 4." if body["model"] == "strong" else "It is 5."
    table = rig.collect()
    assert table.select("id", "model", "score", "response", "team").rows() == [
        ("a", "small", 0, "It is 5.", "red"),
        ("a", "strong", 1, "It is 4.", "red"),
    ]
    results = read_results(rig.out)
    assert results.cost_usd.tolist() == [pytest.approx(list(CALL_USD.values()))]
    assert (results.prompts.splits, results.prompts.human_difficulty.tolist()) == (["test"], [2])


@pytest.mark.parametrize("extension", ["parquet", "csv", "jsonl", "xlsx"])
def test_results_hold_the_same_prompts_as_their_input(rig, extension):
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "=2+2"}]
    document = "<document>" + "A long text. " * 100 + "</document>\nHow many?"
    rig.write(
        [{"messages": [*turns, {"role": "assistant", "content": "4"}]}, {"prompt": document, "reference": 4}]
    )
    rig.out = rig.folder / f"results.{extension}"
    rig.run()
    before, after = read_prompts(rig.folder / "prompts.jsonl"), read_prompts(rig.out)
    assert (after.ids, after.messages, after.references) == (before.ids, before.messages, ["4", "4"])


def test_plans_get_how_each_answer_ended_and_its_logprob_also_from_the_journal(rig):
    def reply(body):
        whole, is_cheap = completion("4"), body["model"] == "cheap"
        if is_cheap:
            whole["choices"][0]["logprobs"] = {"content": [{"logprob": -1}, {"logprob": -2}]}
        whole["choices"][0]["finish_reason"] = "stop" if is_cheap else "length"
        return whole

    # These two columns are of an earlier run's answer, and must not pass for the new ones'.
    rig.write([{"prompt": "2 + 2?", "reference": 4, "finish_reason": "old", "mean_logprob": -9}])
    rig.reply = reply
    for _ in range(2):
        table = rig.collect(grader="exact")
        assert table.select("finish_reason", "mean_logprob").rows() == [("stop", -1.5), ("length", None)]
    responses = read_results(rig.out, responses=True).responses
    assert (responses.text.tolist(), responses.mean_logprob[0, 0], len(rig.calls)) == ([["4", ""]], -1.5, 2)


def test_a_batch_request_keeps_its_settings_and_takes_the_backends_model(rig):
    body = {"model": "gpt-4", "messages": [{"role": "user", "content": "Hi"}], "top_p": 0.5, "stream": True}
    rig.write([{"custom_id": "r1", "url": "/v1/chat/completions", "body": body, "reference": 4}])
    rig.configure(strong={"params": {"reasoning_effort": "low"}})
    assert rig.collect(backends=("strong",), max_tokens=9)["id"].to_list() == ["r1"]
    wanted = {"model": "strong", "top_p": 0.5, "max_tokens": 9, "reasoning_effort": "low"}
    assert rig.calls == [wanted | {"messages": body["messages"]}]


def test_all_four_labels_come_from_the_samples_and_one_greedy_answer(rig):
    rig.write_sums(1)
    samples = itertools.cycle(["4", "5", "5", "6"])
    rig.reply = lambda body: "4" if body["temperature"] == 0 else next(samples)
    options = {"samples": 4, "backends": ("cheap",), "temperature": 0.7}
    row = rig.collect(label="greedy", **options).row(0, named=True)
    labels = {"success_rate": 0.25, "maj_at_k": 0, "pass_at_k": 1, "greedy": 1}
    assert {name: row[name] for name in labels} == labels
    for label, score in labels.items():
        assert rig.scores(label=label, **options) == {"cheap": [score]}
    assert len(rig.calls) == 5


@pytest.mark.parametrize(
    ("votes", "expected"), [("RRab", 1), ("Raab", 0), ("RRaa", 1 / 2), ("Rab", 1 / 3), ("R--", 1), ("---", 0)]
)
def test_majority_counts_a_tie_as_a_draw_and_no_claim_as_no_vote(votes, expected):
    grades = [Grade(float(vote == "R"), None if vote == "-" else vote) for vote in votes]
    assert majority_is_right(grades) == expected


def test_samples_that_never_differ_are_pointed_out(rig, capsys):
    rig.write_sums(2)
    rig.collect(samples=3)
    assert "cheap: its samples never differed" in capsys.readouterr().out


def test_a_reply_without_usage_is_not_free_and_reasoning_is_not_graded(rig):
    rig.write_sums(1)
    rig.reply = lambda body: completion("<think>The answer is 5</think> 4", usage=None)
    table = rig.collect()
    assert table["score"].to_list() == [1, 1]
    assert table["cost_usd"].min() > 0


def test_a_users_function_gets_the_answer_and_the_row(rig, capsys):
    (rig.folder / "mine.py").write_text(
        "def check(answer, row):\n"
        "    return {'pass': row['function'] in answer, 'half': 0.5, 'skip': None, 'big': 7}[row['prompt']]\n"
    )
    rig.write(
        {"prompt": prompt, "function": "look_up"} for prompt in ["pass", "half", "skip", "big", "crash"]
    )
    rig.reply = lambda body: completion(None, tool_calls=[tool_call("c")])
    assert rig.scores(grader=f"{rig.folder}/mine.py:check")["cheap"] == [1, 0.5, None, None, None]
    assert "your grader raised KeyError" in capsys.readouterr().out


def test_each_row_gets_the_grader_that_suits_it(rig):
    rows = [
        ("Half of one?", r"\frac{1}{2}", None, "So it is $0.5$."),
        ("Pick: A) x B) y", "B", None, "The answer is (B)."),
        ("Capital of France?", "Paris", None, "It is Paris."),
        ("The capital of France?", "Paris", "Exact", "It is Paris."),
    ]
    rig.write(
        {"prompt": prompt, "reference": reference, "grader": grader} for prompt, reference, grader, _ in rows
    )
    rig.reply = lambda body: next(answer for prompt, *_, answer in rows if prompt == question(body))
    assert rig.scores()["cheap"] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({}, {"grader": "number"}, "row 1: the number grader needs a reference"),
        ({"reference": "Paris"}, {"grader": "number"}, "row 1: the number grader cannot read"),
        ({"grader": "vibes"}, {}, "row 1: there is no grader named 'vibes'"),
        ({"params": "[1]"}, {}, "row 1: params is not a JSON object"),
        ({}, {"grader": "vibes"}, "--grader is one of"),
        ({}, {"grader": "absent.py:grade"}, "cannot load grade"),
        ({}, {"judge": "nobody"}, "no backend is named 'nobody'"),
        ({}, {"max_cost_usd": json.loads("NaN")}, "finite"),
    ],
)
def test_mistakes_are_found_before_anything_is_paid_for(rig, row, options, message):
    rig.write([{"prompt": "Hi", **row}])
    with pytest.raises(ProberouteError, match=message):
        rig.collect(**options)
    assert rig.calls == []


@pytest.mark.parametrize(
    ("out", "message"), [("out.doc", "unknown kind"), ("prompts.jsonl", "also the input")]
)
def test_a_bad_output_is_found_before_anything_is_paid_for(rig, out, message):
    rig.write_sums(1)
    rig.out = rig.folder / out
    with pytest.raises(ProberouteError, match=message):
        rig.run()
    assert rig.calls == []


def test_replicas_are_asked_once_but_two_models_cannot_share_a_head(rig):
    rig.write_sums(1)
    rig.configure(strong={"head": "cheap", "model": "cheap"})
    assert rig.scores() == {"cheap": [1]}
    rig.configure(strong={"head": "cheap"})
    with pytest.raises(ProberouteError, match="different models with one head"):
        rig.collect()


def test_reasoning_is_not_graded_even_in_json_or_when_it_never_ends(rig):
    rig.write([{"prompt": "Which city?", "reference": "B"}])
    replies = {"cheap": "<think>Answer: B", "strong": '{"answer": "C", "why": "B is too big"}'}
    rig.reply = lambda body: replies[body["model"]]
    assert rig.scores() == {"cheap": [0], "strong": [0]}


def test_private_prompts_stay_private(rig):
    rig.write_sums(1)
    (rig.folder / "prompts.jsonl").chmod(0o600)
    rig.run()
    assert [path.stat().st_mode & 0o777 for path in rig.folder.glob("results.*")] == [0o600, 0o600]


def test_a_column_that_may_hold_the_references_is_pointed_out(rig, capsys):
    rig.write([{"prompt": "2 + 2?", "Expected Answer": 4}])
    rig.run(max_cost_usd=0)
    assert "If the column expected_answer holds" in capsys.readouterr().out


def test_the_prices_that_were_paid_can_be_read_from_the_results(rig):
    rig.write_sums(3)
    usages = ({"prompt_tokens": 50 + n, "completion_tokens": 1 + n * n} for n in itertools.count())
    rig.reply = lambda body: completion("4") | {"usage": next(usages)}
    rig.run()
    paid = {"cheap": Price(input=1, output=1), "strong": Price(input=10, output=10)}
    assert prices_of(read_results(rig.out), {}) == paid


def test_the_cost_counts_the_tokens_that_the_traffic_had_cached(rig):
    rig.configure(strong={"price": {"input": 10, "output": 10, "cached_input": 1}})
    rig.write([{"prompt": "2 + 2?", "reference": 4, "cached_tokens": 80}])
    assert rig.collect()["cost_usd"].to_list() == pytest.approx(
        [CALL_USD["cheap"], CALL_USD["strong"] - 720e-6]
    )
