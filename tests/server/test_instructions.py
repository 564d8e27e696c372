"""A probe that learns from system prompts and tools, from `train` to the gateway."""

import json
import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from proberoute.lab.tables import read_results
from proberoute.lab.train import training_examples
from proberoute.learn.examples import folds_of
from proberoute.learn.fit import fit_probe
from proberoute.probes.conversation import instructions_of
from proberoute.probes.encoder import Encoder
from proberoute.probes.folder import load_probe
from proberoute.probes.instructions import job_of
from tests.cli.test_train_predict_route import proberoute
from tests.probes.planted import EASY, HARD, SPEC, TRAINING_EASY, planted

# The job stands in the middle, where the encoder does not look.
RULES = " ".join(f"Rule {number} is to stay polite and to be brief." for number in range(60))
NAME_IT, VET_IT = (
    f"{RULES} {job}. {RULES}"
    for job in ("Name this text's language", "List every clause that is unenforceable under German law")
)
SCHEMA = {"type": "object", "properties": {"lemma": {"type": "string"}}}
TOOL = {"name": "prove", "description": "Check a formal proof"}
CHAT_TOOLS = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]


def chat(system, text):
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


def write_table(path, prompts):
    """`prompts` are each a system prompt, a text, tools, and whether the cheap model is right."""
    rows = [
        {
            "id": at,
            "messages": json.dumps(chat(system, text)),
            "params": json.dumps({"tools": tools}),
            "model": model,
            "score": int(is_easy or model == "strong"),
        }
        for at, (system, text, tools, is_easy) in enumerate(prompts)
        for model in ("cheap", "strong")
    ]
    pl.DataFrame(rows).write_csv(path)
    return path


def trained_on(folder, prompts):
    examples = training_examples(read_results(write_table(folder / "results.csv", prompts)))
    return fit_probe(examples, Encoder(SPEC))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every text comes with three jobs, so only the instructions tell which prompts are easy."""
    folder = tmp_path_factory.mktemp("instructions")
    jobs = [(NAME_IT, None, True), (VET_IT, None, False), (NAME_IT, CHAT_TOOLS, False)]
    prompts = [(system, text, *rest) for text in TRAINING_EASY[:110] for system, *rest in jobs]
    write_table(folder / "results.csv", prompts)
    prices = {"cheap": {"input": 1, "output": 1}, "strong": {"input": 9, "output": 9}}
    (folder / "prices.json").write_text(json.dumps(prices))
    arguments = "train results.csv --out probe --prices prices.json --depth 2"
    said = proberoute(*arguments.split(), folder=folder).stdout
    assert "Trained on 330 prompts" in said
    (folder / "router.yaml").write_text(said[said.index("\nprobe: ") :])
    return folder


@pytest.fixture(scope="module")
def probe(folder):
    return load_probe(folder / "probe")


def test_the_gateway_routes_one_text_by_its_instructions_in_every_api(start, folder, probe):
    rig = start(probe=folder / "probe", predict=probe.predict)

    def routed(path, **fields):
        headers = rig.ask(EASY[0], path, **fields).headers
        return headers["x-proberoute-backend"], headers["x-proberoute-reason"]

    assert routed("/chat/completions", messages=chat(NAME_IT, EASY[0])) == ("cheap", "routed")
    assert routed("/chat/completions", messages=chat(VET_IT, EASY[0])) == ("strong", "routed")
    assert routed("/responses", instructions=NAME_IT) == ("cheap", "routed")
    assert routed("/messages", system=[{"type": "text", "text": NAME_IT}]) == ("cheap", "routed")
    assert routed("/messages", system=NAME_IT, tools=[TOOL | {"input_schema": SCHEMA}]) == (
        "strong",
        "routed",
    )
    assert routed("/chat/completions") == ("strong", "unfamiliar")
    explained = rig.post("/route", json={"messages": chat(NAME_IT, EASY[0])}).json()
    assert explained["scored_text"] == f"{NAME_IT}\n\n{EASY[0]}"


def test_a_probe_that_saw_no_instructions_neither_reads_nor_shows_them(rig):
    bare, behind = (
        rig.post("/route", json={"messages": messages}).json()
        for messages in (chat(VET_IT, EASY[0])[1:], chat(VET_IT, EASY[0]))
    )
    assert (behind["backend"], behind["scored_text"]) == (bare["backend"], EASY[0])
    assert np.array_equal(planted().predict(HARD, [VET_IT] * 8).p_success, planted().predict(HARD).p_success)


def test_route_predict_and_evaluate_read_the_instructions(folder):
    said = proberoute("route", EASY[0], "--system", NAME_IT, "--config", "router.yaml", folder=folder).stdout
    assert "Backend: cheap (routed" in said
    assert re.search(rf"Scored: .Rule 0.*{re.escape(EASY[0])}", said)

    write_table(
        folder / "new.csv", [(job, text, None, job == NAME_IT) for text in EASY for job in (NAME_IT, VET_IT)]
    )
    proberoute("predict", "new.csv", "--probe", "probe", "--out", "predicted.csv", folder=folder)
    chances = pl.read_csv(folder / "predicted.csv").filter(model="cheap")["p_success"].to_numpy()
    assert chances[::2].min() > 0.8 > 0.2 > chances[1::2].max()

    arguments = "evaluate results.csv --probe probe --prices prices.json"
    said = " ".join(proberoute(*arguments.split(), folder=folder).stdout.split())
    assert "trained on all of these prompts" in said


@pytest.mark.parametrize(
    "other",
    [
        NAME_IT.replace("Name this text's language", "Prove this text's theorem"),
        f"{NAME_IT} Then translate it into Xhosa.",
        "You are a helpful assistant.",
        "",
    ],
    ids=["another job in the middle", "one more order", "another prompt", "none"],
)
def test_instructions_that_training_never_had_are_unfamiliar(probe, other):
    assert probe.predict(EASY[:1] * 2, [NAME_IT, other]).familiar.tolist() == [True, False]


def test_instructions_are_encoded_once_whatever_the_date_or_the_users_name(probe, monkeypatch):
    fresh, encoded = replace(probe), []
    encode = probe.encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda _, prompts: encoded.extend(prompts) or encode(prompts))
    fresh.__dict__["encoder"] = probe.encoder
    stamps = [
        "",
        "Today is Monday, 3 March 2031. The user's name is Maria Lopez.",
        "Current date: 2031-01-02T10:11:12Z\nUser: jdoe\n",
        "You are talking to Jean-Luc. It is now 5:03 PM.",
        "Heute ist der 2. Januar 2031. Der Nutzer heißt Jonas Müller.",
    ]
    prediction = fresh.predict(EASY[:1] * 5, [f"{stamp} {NAME_IT}" for stamp in stamps])
    assert prediction.familiar.all()
    assert len(encoded) == 5 + 1


def test_a_blank_that_took_many_names_in_training_may_take_another(tmp_path):
    names = ["Ana", "Bo", "Cy", "Dee", "Ed", "Flo", "Gus"]
    jobs = {"Add up for {} and be kind.": True, "Find a flaw for {} and be kind.": False}
    prompts = [
        (job.format(names[at % 7]), text, None, is_easy)
        for at, text in enumerate(TRAINING_EASY[:35])
        for job, is_easy in jobs.items()
    ]
    asked = [*(job.format("Zoe Quinn") for job in jobs), "Write a novel for Ana and be kind."]
    prediction = trained_on(tmp_path, prompts).predict(TRAINING_EASY[:1] * 3, asked)
    assert prediction.familiar.tolist() == [True, True, False]
    assert prediction.p_success[0, 0] > 0.7 > 0.3 > prediction.p_success[1, 0]


def test_where_every_request_had_its_own_instructions_new_ones_of_that_kind_are_familiar(tmp_path):
    prompts = [
        (f"Answer from this.\n{text}", "Begin.", None, at % 2) for at, text in enumerate(TRAINING_EASY[:80])
    ]
    probe = trained_on(tmp_path, prompts)
    alike = probe.predict(["Begin."] * 8, [f"Answer from this.\n{text}" for text in EASY])
    assert alike.familiar.sum() >= 6
    for new in (
        [f"Answer from this.\n{text}" for text in HARD],
        [f"Answer for this.\n{text}" for text in EASY],
    ):
        assert not probe.predict(["Begin."] * 8, new).familiar.any()


def test_one_system_prompt_with_a_changing_date_is_no_variety(tmp_path):
    prompts = [
        (f"Be brief. Today is {2000 + at}-01-02.", text, None, at % 2)
        for at, text in enumerate(TRAINING_EASY[:40])
    ]
    assert training_examples(read_results(write_table(tmp_path / "results.csv", prompts))).jobs is None


def test_prompts_with_one_text_share_a_fold(probe):
    held_out = probe.held_out
    assert len(set(zip(held_out.text_hashes, held_out.folds, strict=True))) == 110
    assert np.bincount(folds_of(np.zeros(40, int))).tolist() == [8] * 5


@pytest.mark.parametrize(
    "pair",
    [
        ("Answer the user in French.", "Answer the user in Xhosa."),
        ("Name German cities.", "Name Uzbek cities."),
        ("Write 20 words.", "Write 2000 words."),
        ("Be brief.", "Be brief. Audit every contract that was signed before 2031-01-02."),
    ],
)
def test_a_word_that_changes_the_work_changes_the_job(pair):
    assert job_of(pair[0]) != job_of(pair[1])


@pytest.mark.parametrize("tools", [None, 5, "x", [None, 5, {"function": 5}, {"name": 5, "parameters": []}]])
def test_tools_of_any_shape_are_read(tools):
    assert instructions_of([{"role": "developer", "content": "Be brief \ud83d"}], tools).startswith(
        "Be brief"
    )
