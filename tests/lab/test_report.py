"""The three outputs of `proberoute evaluate`, from a real probe, with the page in a real browser."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from proberoute.cli.app import app
from proberoute.lab.report.page import write_report
from proberoute.lab.report.text import as_verdict
from proberoute.lab.wording import dollars
from proberoute.probes.errors import ConfigError
from proberoute.router.prices import Price
from tests.lab.evaluation_cases import Case, neutral_texts, table_of
from tests.probes.planted import EASY, HARD, TRAINING_EASY, TRAINING_HARD, planted_probe

CHEAP = '<img src=x onerror="window.hacked=1"> $x^$ {{ 7 * 7 }}'
STRONG = "</svg></table><script>window.hacked=1</script> 模型 " + "long" * 30
TASK = "<iframe src=x></iframe> & <marquee>"
PROMPT = "</div></section><script>window.hacked=1</script><!-- <img src=x>"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """The folder, and the JSON. The cheap model fails some of the easy prompts here."""
    folder = tmp_path_factory.mktemp("evaluate")
    easy, hard = [*TRAINING_EASY, *EASY], [*dict.fromkeys([*TRAINING_HARD, *HARD])]
    is_easy = np.arange(len(easy + hard)) < len(easy)
    table_of(
        easy + hard,
        {CHEAP: is_easy & (np.arange(len(is_easy)) >= 2), STRONG: np.ones(len(is_easy))},
        task=np.where(is_easy, TASK, "proofs"),
        human_difficulty=np.where(is_easy, 1, 5),
        output_tokens=np.where(is_easy, 20, 200),
    ).write_csv(folder / "<b>results.csv")
    prices = {CHEAP: {"input": 1, "output": 1}, STRONG: {"input": 10, "output": 10}}
    (folder / "prices.json").write_text(json.dumps(prices))
    probe = planted_probe(folder / "probe", (CHEAP, STRONG))
    options = ["--probe", probe, "--prices", folder / "prices.json", "--max-quality-loss", 0.02]
    options += ["--json", "--report", folder / "new/report.html"]
    command = map(str, ["evaluate", folder / "<b>results.csv", *options])
    done = CliRunner().invoke(app, list(command), catch_exceptions=False)
    return folder, json.loads(done.stdout, parse_constant=pytest.fail)


def opened(browser, path, width=1200):
    """The page, once it is known to fetch nothing, run nothing and hold no element from a table's text."""
    # The page's content policy is a second line of defence, and would hide a failure of the first.
    page = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=True, offline=True)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(path.as_uri())
    assert (requests, errors, page.evaluate("window.hacked")) == ([path.as_uri()], [], None)
    assert page.locator("script, img, iframe, marquee, link").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def test_new_prompts_are_encoded_and_known_ones_are_not_taken_for_new(outputs):
    found = outputs[1]
    assert found["verdict"]["advice"] == "route"
    assert found["prompts"]["scored"] > found["prompts"]["trained_on"] == found["prompts"]["probe_training"]
    assert found["prompts"]["baseline_training"] == found["prompts"]["probe_training"]
    assert found["backends"][1]["auroc"]["value"] > 0.98


def test_difficulty_probes_find_the_planted_rating_and_lengths(outputs):
    difficulty = outputs[1]["difficulty"]
    strong, cheap = difficulty["models"]
    assert difficulty["human_probe"]["low"] > 0.8  # two levels allow at most 0.87
    assert min(cheap[name]["low"] for name in ("model_probe", "length_follows_human_probe")) > 0.75
    assert strong["model_probe"] is None  # it never fails


@pytest.mark.parametrize("width", [1200, 375])
def test_the_page_shows_every_section_with_names_as_text(outputs, browser, width):
    folder, found = outputs
    page = opened(browser, folder / "new/report.html", width)
    sections = [section.get_attribute("id") for section in page.locator("main > section").all()]
    assert sections == [
        "summary",
        "bills",
        "tasks",
        "verdict",
        "frontier",
        "predictions",
        "misroutes",
        "difficulty",
        "probe",
    ]
    assert page.inner_text("h1") == found["verdict"]["headline"]
    assert dollars(found["summary"]["saving_usd"]["value"]) in page.inner_text("#summary .figure")
    assert page.locator("#summary li code").first.inner_text() == "probe:"
    assert "<b>results.csv" in page.inner_text(".source")
    for section, names in {"frontier": (CHEAP, STRONG), "tasks": (TASK,), "misroutes": (CHEAP, TASK)}.items():
        assert all(name in page.inner_text(f"#{section}") for name in names)
    boxes = [plot.bounding_box() for plot in page.locator("svg").all()]
    assert len(boxes) == 4 and all(min(box["width"], box["height"]) > 150 for box in boxes)
    assert page.locator(".heat td").count() == len(found["probe"]["sweep"])
    assert page.locator(".heat .chosen").count() == len(found["probe"]["chosen"])


def test_prompts_that_hold_html_stay_text(tmp_path, browser):
    name, scores = "cheap\x1b[2J", np.arange(600) > 0
    texts = [f"{PROMPT} {text} {'x' * 5000}" for text in neutral_texts(600)]
    case = Case(tmp_path, texts, {name: scores, "strong": np.ones(600)}, {name: 0.9, "strong": 0.99})
    found = case.evaluate(prices={name: Price(input=0, output=0), "strong": Price(input=1, output=1)})
    write_report(found, "results", tmp_path / "report.html")
    shown = opened(browser, tmp_path / "report.html").inner_text(".prompt")
    assert shown.startswith(f"{PROMPT} 0000000") and len(shown) < 1000
    assert "use cheap" in as_verdict(found) and "\x1b" not in as_verdict(found)


def test_without_json_the_verdict_is_short_and_a_report_never_replaces_a_table(outputs, monkeypatch):
    folder, found = outputs
    monkeypatch.chdir(folder)
    command = ["evaluate", "<b>results.csv", "--probe", "probe", "--prices", "prices.json"]
    lines = CliRunner().invoke(app, [*command, "--max-quality-loss", "0.02"]).stdout.splitlines()
    assert lines[0] == found["verdict"]["headline"] and len(lines) < 15
    assert isinstance(
        CliRunner().invoke(app, [*command, "--report", "<b>results.csv"]).exception, ConfigError
    )
