import json
import re
import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from proberoute.lab.tables import read_prompts, read_results, write_table
from proberoute.probes.errors import TableError
from proberoute.probes.probe import HeadCard
from proberoute.router.config import BackendConfig
from proberoute.router.prices import read_prices

CLEAN = """\
id,prompt,model,score,output_tokens
1,"Add 3, 4",cheap,0.25,1450
1,"Add 3, 4",strong,1,12.5
2,Où?,cheap,0,40
2,Où?,strong,,
"""
SEMICOLONS = """\
id;prompt;model;score;output_tokens
1;Add 3, 4;cheap;0,25;1.450
1;Add 3, 4;strong;1;12,5
2;Où?;cheap;0;40
2;Où?;strong
"""
AS_SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "another case": CLEAN.replace(
        "id,prompt,model,score,output_tokens", "ID, Prompt ,MODEL,Score,Output Tokens"
    ),
    "a title": "Prompt results; March\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n2,", "\n,,,,\n\n2,"),
    "verdicts and percentages": CLEAN.replace(",1,", ",TRUE,")
    .replace(",0,", ",False,")
    .replace("0.25", "25%"),
    "thousands": CLEAN.replace("1450", '"1,450"'),
    "ids through a float column": CLEAN.replace("\n1,", "\n1.0,").replace("\n2,", "\n2.0,"),
    "an accent stored apart, once": CLEAN.replace("Où?,strong", "Ou\u0300? ,strong"),
    "the same with no ids": re.sub(r"(?m)^\w+,", "", CLEAN.replace("Où?,strong", "Ou\u0300? ,strong")),
    "full-width digits": CLEAN.replace("0.25", "０．２５"),
    "no ids": re.sub(r"(?m)^\w+,", "", CLEAN),
}


def saved(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


def jsonl(tmp_path, *records):
    return saved(tmp_path, "\n".join(map(json.dumps, records)), "table.jsonl")


def assert_is_the_clean_table(results):
    assert (results.prompts.ids, results.prompts.texts) == (["1", "2"], ["Add 3, 4", "Où?"])
    assert results.models == ("cheap", "strong")
    np.testing.assert_array_equal(results.score, [[0.25, 1], [0, np.nan]])
    np.testing.assert_array_equal(results.output_tokens, [[1450, 12.5], [40, np.nan]])
    assert np.isnan(results.cost_usd).all()


@pytest.mark.parametrize("way", AS_SAVED)
def test_a_csv_as_people_save_it_reads_like_the_clean_one(tmp_path, way):
    assert_is_the_clean_table(read_results(saved(tmp_path, AS_SAVED[way])))


@pytest.mark.parametrize("extension", ["parquet", "CSV", "tsv", "jsonl", "xlsx"])
def test_every_format_reads_back_what_was_written(tmp_path, extension):
    write_table(pl.read_csv(CLEAN.encode()), path := tmp_path / "new folder" / f"table[1].{extension}")
    assert_is_the_clean_table(read_results(path))


def test_a_workbook_may_have_a_cover_a_title_and_mixed_cells(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "table.xlsx") as workbook:
        workbook.add_worksheet().write("A1", "Read me")
        sheet = workbook.add_worksheet()
        sheet.write("B2", "Results")
        sheet.write_row("B4", ["Prompt", "Model", "Score", "Cost USD"])
        sheet.write_row("B5", ["One", "m", True, 1.23456789e-9])
        sheet.write_row("B7", ["Two", "m", "0,5", 0])
    results = read_results(path)
    assert (results.score.tolist(), results.cost_usd.tolist()) == ([[1], [0.5]], [[1.23456789e-9], [0]])
    assert results.prompts.columns["#row"].to_list() == [5, 7]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "t.csv",
            "Title\n\n" + CLEAN.replace("0.25", "n/a"),
            'row 4: score is "n/a"; give a number from 0 to 1',
        ),
        ("t.csv", CLEAN.replace("0.25", "25"), 'row 2: score is "25"'),
        ("t.csv", CLEAN.replace(",40", ",-40"), 'row 4: output_tokens is "-40"'),
        ("t.csv", "prompt;model;score;output_tokens\na;m;1;1.450", "row 2: .*fraction or thousands"),
        ("t.csv", CLEAN.replace("2,Où?,cheap", "1,Où?,cheap"), "row 4: .*this id with another prompt"),
        ("t.csv", CLEAN.replace("2,Où?,cheap", ",Où?,cheap"), "row 4: id is empty"),
        *(
            ("t.csv", CLEAN.replace("Où?,cheap", f"Où?,{typed}"), 'row 4: .*row 2 has "cheap"')
            for typed in ("Cheap", "cheap.", "ｃｈｅａｐ")
        ),
        ("t.csv", CLEAN.replace("Où?", ""), "row 4: prompt is empty"),
        ("t.csv", CLEAN.replace("Où?", "Où, là?"), "row 4: 6 cells under a header of 5"),
        ("t.csv", CLEAN.replace("Où?,cheap", '"Où?,cheap'), "row 4: a quoted cell"),
        ("t.csv", "id,prompt,model,score,split\n1,a,m,1,train\n1,a,n,1,test", "row 3: .*another split"),
        ("t.csv", "prompt,model,score,Score\na,m,1,0", "two columns named score"),
        ("t.csv", "prompt,model\na,m", "no column named score"),
        ("t.csv", "question,model,score\na,m,1", "prompt or messages; it has question, model, score"),
        ("t.csv", "prompt,model,score\n", "has no rows"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", "", "is empty"),
        ("t.jsonl", '{"prompt": "a"}\n\n{"prompt":', "row 3: not JSON"),
        ("t.jsonl", "[" * 100_000, "row 1: not JSON"),
        ("t.jsonl", '{"messages": "hello", "model": "m", "score": 1}', "row 1: messages is not JSON"),
        (
            "t.jsonl",
            '{"messages": [1], "model": "m", "score": 1}',
            "row 1: messages is not a list of messages",
        ),
        ("t.jsonl", '{"messages": [{"role": "human"}], "model": "m", "score": 1}', "unknown role 'human'"),
        ("t.jsonl", '{"messages": [{"role": "user"}], "model": "m", "score": 1}', "without a question"),
        ("t.parquet", CLEAN, "cannot read"),
        ("t.xlsx", CLEAN, "cannot read"),
        ("t.doc", CLEAN, "unknown kind of table"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_table_is_refused_with_its_row_and_cause(tmp_path, name, text, message):
    with pytest.raises(TableError, match=message):
        read_results(saved(tmp_path, text, name))


def test_a_split_or_task_typed_another_way_is_the_same_one(tmp_path):
    text = "prompt,model,score,split,task\na,m,1,test,Géo\na,n,0,Ｔest.,\nb,m,1,,ge\u0301o.\nc,m,1,,"
    prompts = read_results(saved(tmp_path, text)).prompts
    assert (prompts.splits, prompts.tasks) == (["test", None, None], ["Géo", "Géo", None])


def test_a_workbook_with_no_prompt_column_is_refused_with_the_header_that_it_has(tmp_path):
    write_table(pl.DataFrame({"Question": ["Why?"], "Answer": ["So."]}), tmp_path / "t.xlsx")
    with pytest.raises(TableError, match="it has Question, Answer"):
        read_prompts(tmp_path / "t.xlsx")


def test_models_can_be_chosen_and_rows_taken(tmp_path):
    path = saved(tmp_path, CLEAN)
    results = read_results(path, ["strong", "cheap"]).take(np.array([True, False]))
    assert (results.score.tolist(), results.prompts.ids) == ([[1, 0.25]], ["1"])
    assert read_results(path, ["strong"]).score.shape == (2, 1)
    with pytest.raises(TableError, match="no results for gpt; it has cheap, strong"):
        read_results(path, ["gpt"])


def test_repeated_rows_are_samples_and_nan_is_missing(tmp_path):
    rows = ({"prompt": "a", "model": "m", "score": score} for score in (1, False, float("nan"), "0.5"))
    assert read_results(jsonl(tmp_path, *rows)).score.tolist() == [[0.5]]


def test_details_of_a_prompt_are_tidied(tmp_path):
    prompts = read_prompts(saved(tmp_path, "prompt,split,Level\na, Test. ,Level 3\nb,,Easy\nc,train,?"))
    assert prompts.splits == ["test", None, "train"]
    np.testing.assert_array_equal(prompts.human_difficulty, [3, 1, np.nan])


@pytest.mark.parametrize(("name", "header"), [("p.txt", ""), ("p.csv", "prompt\n")])
def test_a_plain_list_has_one_prompt_a_line(tmp_path, name, header):
    prompts = read_prompts(saved(tmp_path, f'{header}One, "two"\u2028three\r\n\r\nFour\r\nFour', name))
    assert (prompts.ids, prompts.texts) == (["1", "2", "3"], ['One, "two"\u2028three', "Four", "Four"])


ASKED = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "2 + 2?"}]
ANSWER = {"role": "Assistant", "content": "4", "weight": 1}


@pytest.mark.parametrize(
    ("record", "expected_id", "reference"),
    [
        ({"custom_id": "r1", "body": {"model": "m", "messages": ASKED}}, "r1", None),
        ({"custom_id": "r1", "body": {"instructions": "Be brief", "input": "2 + 2?"}}, "r1", None),
        ({"messages": [*ASKED, ANSWER]}, "1", "4"),
        ({"messages": [*ASKED, ANSWER], "reference": "four"}, "1", "four"),
        ({"input": {"messages": ASKED}, "preferred_output": [ANSWER]}, "1", "4"),
    ],
)
def test_batch_and_fine_tuning_files_are_prompts(tmp_path, record, expected_id, reference):
    prompts = read_prompts(jsonl(tmp_path, record))
    assert (prompts.ids, prompts.messages, prompts.references) == ([expected_id], [ASKED], [reference])
    assert prompts.texts == ["2 + 2?"]


def test_parquet_may_hold_messages_as_structs(tmp_path):
    conversations = [[ASKED[0], ASKED[1] | {"name": "Ana"}], ASKED]
    table = pl.read_json(json.dumps([{"messages": one, "model": "m"} for one in conversations * 2]).encode())
    table.write_parquet(path := tmp_path / "table.parquet")
    assert read_prompts(path).messages == conversations


FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "  =1", "{=1+1}", "'=1", "a;=1+1"]


def test_text_never_becomes_a_formula(tmp_path):
    table = pl.DataFrame({"prompt": FORMULAS, "=name": FORMULAS}, schema_overrides={"=name": pl.Categorical})
    write_table(table, tmp_path / "t.csv")
    write_table(table, tmp_path / "t.xlsx")
    cells = pl.read_csv(tmp_path / "t.csv", has_header=False).unpivot()["value"]
    assert not cells.str.contains(r"^\s*[=+@-]").any()
    assert b"<f" not in zipfile.ZipFile(tmp_path / "t.xlsx").read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize("extension", ["csv", "jsonl", "xlsx"])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(texts=st.lists(st.text("=+-@'\",;\t\n 1aé<&_x").map(str.strip).filter(bool), min_size=1))
def test_any_text_survives_a_round_trip(tmp_path_factory, extension, texts):
    path = tmp_path_factory.getbasetemp() / f"round-trip.{extension}"
    write_table(pl.DataFrame({"prompt": texts + FORMULAS}), path)
    assert read_prompts(path).columns["prompt"].to_list() == texts + FORMULAS


def test_a_failed_write_cuts_no_text_and_leaves_the_old_table(tmp_path):
    write_table(pl.DataFrame({"prompt": ["old"]}), path := tmp_path / "t.xlsx")
    with pytest.raises(TableError, match="row 2: prompt is longer than"):
        write_table(pl.DataFrame({"prompt": ["x" * 40_000]}), path)
    assert read_prompts(path).texts == ["old"]
    assert list(tmp_path.iterdir()) == [path]


def test_a_name_is_one_name_however_its_accents_are_stored(tmp_path):
    composed, apart = "modèle", "mode\u0300le"
    table, prices = tmp_path / "results.csv", tmp_path / "prices.json"
    rows = [(apart, "a", composed, 1), (composed, "a", "other", 0), ("2", "b", apart, 0)]
    lines = [f"{id_},{prompt},{model},{score},{model},x" for id_, prompt, model, score in rows]
    table.write_text("\n".join([f"id,prompt,model,score,task,{apart}", *lines]), encoding="utf-8")
    results = read_results(table)
    assert (results.models, results.prompts.ids) == ((composed, "other"), [apart, "2"])
    assert results.prompts.tasks == [composed] * 2 and composed in results.prompts.columns
    assert read_results(table, [apart]).score.tolist() == [[1], [0]]

    prices.write_text(json.dumps({apart: {"input": 1, "output": 1}}))
    backend = BackendConfig(name="a", base_url="http://127.0.0.1", model="m", head=apart)
    head = HeadCard(
        name=apart, labels=1, accuracy=1, mean_output_tokens=1, max_output_tokens=1, measured_lengths=True
    )
    assert [*read_prices(prices), backend.head, head.name] == [composed] * 3


def test_a_logprob_is_read_like_any_number_and_never_dropped_in_silence(tmp_path):
    path, header = tmp_path / "results.csv", "prompt;model;score;mean_logprob\n"
    path.write_text(f"{header}A;m;1;-0,75\nB;m;1;−1,5\n", encoding="utf-8")
    assert read_results(path, responses=True).responses.mean_logprob.tolist() == [[-0.75], [-1.5]]
    path.write_text(f"{header}A;m;1;(0,75)\n")
    with pytest.raises(TableError, match="row 2: mean_logprob is"):
        read_results(path, responses=True)
