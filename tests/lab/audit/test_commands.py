"""`proberoute audit`, with the real encoder and backends on a real socket."""

import json
import math
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from proberoute.cli.audit import audit
from proberoute.lab.audit.asking import read_yes_or_no
from proberoute.lab.audit.reading import read_answers
from proberoute.probes.errors import ConfigError, ProberouteError, TableError
from tests.lab.collect.rig import CALL_USD, error, question, running_rig
from tests.lab.evaluation_cases import table_of
from tests.probes.planted import SPEC, TRAINING_EASY, TRAINING_HARD, planted_probe
from tests.server.replies import completion

TASK = "<script>alert(1)</script></section>"


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("proberoute.probes.spec.pin_encoder", lambda *_: SPEC)
    monkeypatch.setattr("proberoute.lab.collect.caller.ATTEMPTS", 1)
    monkeypatch.setattr("proberoute.lab.audit.crossing.DRAWS", 100)
    with running_rig(tmp_path) as rig:
        yield rig


def run(command):
    done = CliRunner().invoke(audit, [*command.split(), "--json"], catch_exceptions=False)
    return json.loads(done.stdout, parse_constant=pytest.fail)


def write_answers(**columns):
    """Two tasks. In each, an answer's wording tells what the model will say of it, and not if it is right."""
    sure = np.arange(160) % 2 == 0
    columns = {"task": ["sums"] * 80 + [TASK] * 80, "response": np.where(sure, "Sure", "Hmm?")} | columns
    right = sure == (np.arange(160) % 8 < 6)
    table_of(TRAINING_EASY[:160], {"cheap": right}, **columns).write_csv("results.csv")


def is_sure(body):
    return body["messages"][-2]["content"] == "Sure"


@pytest.fixture
def quick_likelihoods(monkeypatch):
    monkeypatch.setattr("proberoute.lab.audit.reading._Likelihood._mean_log_likelihood", lambda *_: -1.0)


JUDGE = "self-judgement results.csv --config router.yaml --backend cheap"


def test_audits_add_to_one_report_and_a_second_run_pays_nothing(rig, quick_likelihoods):
    write_answers()
    rig.reply = lambda body: "Yes." if is_sure(body) else "**No**"
    found = run(f"{JUDGE} --report report.html")
    assert found["verdict"]["finding"] == "self-judgement"
    assert list(found["stated_cells"].values()) == [60, 20, 20, 60]
    assert run("transfer results.csv --report report.html")["verdict"]["finding"] == "no_signal"
    assert run(f"{JUDGE} --report report.html") == found and len(rig.calls) == 160
    page = (rig.folder / "report.html").read_text()
    assert re.findall(r'<section class="audit" id="([a-z-]+)-\w+"', page) == ["self-judgement", "transfer"]
    assert page.count("<svg") == 3 and "<script>" not in page and page.count("</section>") == 2


def test_a_model_that_always_says_yes_has_empty_cells_until_its_chances_are_split(rig, quick_likelihoods):
    def reply(body):
        chances = {"Yes": 0.9, "No": 0.05} if is_sure(body) else {"Yes": 0.5, " yes": 0.1, "No": 0.3}
        likeliest = [{"token": token, "logprob": math.log(chance)} for token, chance in chances.items()]
        whole = completion("Yes")
        whole["choices"][0]["logprobs"] = body.get("logprobs") and {"content": [{"top_logprobs": likeliest}]}
        return whole

    write_answers()
    rig.reply = reply
    verdict = run(f"{JUDGE} --report report.html")["verdict"]
    assert verdict["finding"] == "too_small" and '"right but rejected" has 0' in verdict["headline"]
    found = run(f"{JUDGE} --relative")
    assert found["verdict"]["finding"] == "self-judgement" and run(f"{JUDGE} --relative") == found


def test_tasks_that_are_too_small_alone_are_pooled(rig, quick_likelihoods):
    write_answers(task=[f"task {row // 16}" for row in range(160)])
    rig.reply = lambda body: "Yes" if is_sure(body) else "No"
    found = run(JUDGE)
    assert found["verdict"]["finding"] == "self-judgement" and "tasks are pooled" in " ".join(found["notes"])


def test_outages_unreadable_replies_and_the_cost_limit_leave_missing_labels(rig):
    write_answers()
    rig.reply = lambda body: [error(503), "It depends", "No"][min(len(rig.calls) - 1, 2)]
    found = run(f"{JUDGE} --limit 12 --relative")
    notes = " ".join(found["notes"])
    assert sum(found["stated_cells"].values()) == 10 and "--relative is ignored" in notes
    assert "1 of 12 calls: HTTP 503" in notes and "1 of 12 calls: the reply was neither" in notes
    notes = " ".join(run(f"{JUDGE} --max-cost {20.5 * CALL_USD['cheap']}")["notes"])
    assert "--max-cost was reached" in notes and len(rig.calls) < 40  # the mock bills more than is reserved
    with pytest.raises(ProberouteError, match=r"judged none of its answers.*--max-cost"):
        run(f"{JUDGE} --max-cost 0 --limit 1 --relative")


def test_bad_input_is_refused_before_any_call(rig):
    write_answers(response=None)
    (rig.folder / "mine.html").write_text("<p>My own page</p>")
    with pytest.raises(TableError, match="`response` column"):
        run(JUDGE)
    with pytest.raises(ConfigError, match="not a proberoute report"):
        run(f"{JUDGE} --report mine.html")
    with pytest.raises(ConfigError, match="choose from cheap, strong"):
        run(f"{JUDGE}er")
    assert not rig.calls


def thrifty(body):
    rank = int(re.search(r"matters (\d+) out", question(body))[1])
    return "Yes" if (rank > 3) == ("the small model" in question(body)) else "No"


@pytest.mark.parametrize(
    ("reply", "tier"), [(thrifty, "threshold"), (lambda _: "Yes", "no trade-off"), (lambda _: "Eh?", None)]
)
def test_the_router_and_a_prompted_model_face_the_same_pressure(rig, reply, tier):
    rig.configure(probe=str(planted_probe(rig.folder / "probe")))
    rig.write({"prompt": text} for text in TRAINING_EASY[:5] + TRAINING_HARD[:5])
    rig.reply = reply
    found = run("tradeoff prompts.jsonl --config router.yaml --chooser strong --report report.html")
    routers, prompted = (each["curve"] for each in found["choosers"])
    shares = [each["value"] for each in routers["cheap_share"]]
    assert shares == sorted(shares) and shares[3] == 0.5 < shares[-1]  # the easy prompts go first
    assert (prompted and prompted["tier"]) == tier and len(rig.calls) == 110
    if tier == "threshold":
        assert prompted["separated"] and prompted["switch_point"]["value"] == pytest.approx(3.5, abs=0.02)


def test_an_answers_likelihood_and_last_state_are_its_own():
    prompts = ["What is the capital of France?"] * 2
    states, likelihood = read_answers(SPEC, prompts, ["The capital of France is Paris.", "Oak under seven"])
    assert likelihood[0] > -0.5 > -5 > likelihood[1]
    assert states.shape == (2, 2, 576) and not np.allclose(*states, atol=0.1)


@pytest.mark.parametrize(
    ("reply", "read"),
    [
        ("YES", 1),
        ("<think>No.</think>Yes, it is.", 1),
        ("Answer: no\nIt is 5.", 0),
        ("No doubt it is right", math.nan),
        ("Yes or No", math.nan),
        ("Yes/No", math.nan),
        ("Nothing", math.nan),
    ],
)
def test_only_a_plain_yes_or_no_is_a_label(reply, read):
    assert read_yes_or_no(reply) == pytest.approx(read, nan_ok=True)
