import asyncio
import signal
import subprocess
import threading
from contextlib import closing

import polars as pl
import pytest

from proberoute.lab.collect.journal import Journal
from proberoute.probes.errors import ProberouteError
from tests.lab.collect.rig import CALL_USD, judged


def test_the_estimate_comes_first_and_a_limit_of_zero_sends_nothing(rig, capsys):
    rig.write({"prompt": f"Poem {n}"} for n in range(10))
    assert rig.collect(max_cost_usd=0, samples=2) is None
    assert rig.calls == []
    table = capsys.readouterr().out.partition("Estimated bill: $")[0].splitlines()[-3:]
    calls = {line[:16].strip(): line[16:].split()[1] for line in table}
    assert calls == {"cheap": "20", "strong": "20", "strong as judge": "20"}


def test_after_a_trial_the_estimate_uses_real_lengths(rig, capsys):
    rig.write_sums(5)
    rig.collect()
    rig.write_sums(105)
    capsys.readouterr()
    rig.collect(max_cost_usd=0)
    kept, calls, _, output_tokens = capsys.readouterr().out.splitlines()[2].split()[1:5]
    assert (kept, calls, output_tokens) == ("5", "100", "2,000")


@pytest.mark.parametrize("concurrency", [1, 8])
def test_the_limit_holds_across_runs(rig, concurrency):
    rig.write_sums(200)
    for limit in (0.02, 0.02, 0.04):
        rig.collect(max_cost_usd=limit, concurrency=concurrency, backends=("strong",))
        assert limit <= len(rig.calls) * CALL_USD["strong"] < limit + CALL_USD["strong"] * concurrency
    assert pl.read_parquet(rig.out)["score"].count() == len(rig.calls)


def test_a_small_limit_is_not_swamped_by_the_first_burst_of_calls(rig):
    rig.write_sums(200)
    rig.collect(max_cost_usd=2.5 * CALL_USD["strong"], backends=("strong",))
    assert len(rig.calls) < 10


def test_the_judge_spends_from_the_same_limit(rig):
    rig.write({"prompt": f"Poem {n}"} for n in range(50))
    rig.reply = lambda body: "VERDICT: BOTH" if judged(body) else body["model"]
    assert rig.collect(max_cost_usd=0.02, concurrency=1)["score"].count() > 0
    assert sum(CALL_USD[call["model"]] for call in rig.calls) < 0.02 + sum(CALL_USD.values())


def test_regrading_reordering_and_more_samples_pay_only_for_what_is_new(rig):
    rig.write([{"prompt": "One", "reference": 4}, {"prompt": "Two", "reference": 4}])
    assert rig.scores()["cheap"] == [1, 1]
    rig.write([{"prompt": "Two", "reference": 5}, {"prompt": "One", "reference": 4}])
    assert rig.scores(grader="exact")["cheap"] == [0, 1]
    assert len(rig.calls) == 4
    rig.collect(samples=3)
    assert len(rig.calls) == 12


def test_a_corrected_price_reaches_kept_answers(rig):
    rig.write_sums(1)
    rig.collect()
    rig.configure(cheap={"price": {"input": 2, "output": 2}})
    assert rig.collect()["cost_usd"][0] == pytest.approx(2 * CALL_USD["cheap"])
    assert len(rig.calls) == 2


def test_a_changed_model_is_asked_again_and_a_repeated_prompt_is_not(rig):
    rig.write([{"prompt": "One", "reference": 4}] * 3)
    assert rig.scores()["cheap"] == [1, 1, 1]
    rig.configure(cheap={"model": "newer"})
    rig.collect()
    assert sorted(call["model"] for call in rig.calls) == ["cheap", "newer", "strong"]


def test_a_second_run_cannot_pay_for_the_same_answers(rig):
    rig.write_sums(1)
    with (
        closing(Journal(rig.folder / "results.answers.sqlite")),
        pytest.raises(ProberouteError, match="another"),
    ):
        rig.collect()


def test_a_killed_run_resumes_without_paying_twice(rig):
    rig.write_sums(30)
    stuck = threading.Event()

    async def reply(body):
        if len(rig.calls) > 10:
            if rig.in_flight == 4:
                stuck.set()
            await asyncio.sleep(60)
        return "4"

    rig.reply = reply
    with subprocess.Popen(rig.command("--concurrency", 4, "--backends", "cheap")) as process:
        assert stuck.wait(30)
        process.kill()
    rig.reply = lambda body: "4"
    assert rig.scores(backends=("cheap",)) == {"cheap": [1] * 30}
    assert len(rig.calls) == 30 + 4


def test_ctrl_c_keeps_the_answers_in_flight(rig):
    rig.write_sums(30)
    full, release = threading.Event(), threading.Event()

    async def reply(body):
        if rig.in_flight == 4:
            full.set()
        await asyncio.to_thread(release.wait, 30)
        return "4"

    rig.reply = reply
    with subprocess.Popen(rig.command("--concurrency", 2), stderr=subprocess.PIPE, text=True) as process:
        assert full.wait(30)
        process.send_signal(signal.SIGINT)
        assert "Waiting" in process.stderr.readline() + process.stderr.readline()
        release.set()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert pl.read_parquet(rig.out)["score"].count() == len(rig.calls) == 4


def test_a_full_disk_stops_the_spending_with_one_message(rig):
    rig.write_sums(300)
    limited = ["sh", "-c", 'ulimit -f 400 && exec "$@"', "sh", *rig.command("--concurrency", 10)]
    errors = subprocess.run(limited, capture_output=True, text=True).stderr
    assert errors.startswith("error: cannot keep answers in")
    assert len(errors.splitlines()) == 1
    assert len(rig.calls) < 200
