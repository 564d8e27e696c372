"""The manual's code blocks run."""

import re
import shlex

import psutil
import pytest
from typer.main import get_command

from proberoute.cli.app import app
from proberoute.probes.encoder import Encoder
from tests.cli.gateway_process import serving
from tests.docs.pages import PAGES, blocks
from tests.docs.reader import GATEWAY, Models, Reader
from tests.server.rig import Loop, new_http_client

# A block that matches is not run. Its `proberoute` commands must still parse, and its files must exist.
NOT_RUN = {
    r"\bdocker |^FROM ": "needs Docker",
    r"\b(helm|kubectl) ": "needs a Kubernetes cluster",
    r"vllm serve|--encoder-url": "needs vLLM; tests/vllm replays its replies",
    r"uv pip install|pytest": "installs or tests the project, as .ci/run does",
    r"python (-m )?(benchmarks|scripts)": "takes minutes, or public data",
}
_engines = {}


def is_run(block):
    return not any(re.search(pattern, block.text, re.MULTILINE) for pattern in NOT_RUN)


def examples(page):
    found = blocks(page)[2:] if page == "README.md" else blocks(page)  # those two have a test of their own
    return [block for block in found if is_run(block) and block.language != "text"]


@pytest.fixture(scope="module")
def models():
    loop, models = Loop(), Models("models")
    loop.run(models.start())
    yield models
    loop.run(models.stop())
    _engines.clear()


@pytest.fixture
def reader(models, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PROBEROUTE_DATA", str(tmp_path / "data"))  # or a page would find the store of another
    load = Encoder.local_engine

    def load_once(encoder, device):
        if encoder.spec not in _engines:
            _engines[encoder.spec] = load(encoder, device)
        return _engines[encoder.spec]

    monkeypatch.setattr(Encoder, "local_engine", load_once)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-key")
    monkeypatch.delenv("PROBEROUTE_API_KEYS", raising=False)
    with new_http_client() as http:
        reader = Reader(models, http, capsys, monkeypatch)
        yield reader
        reader.stop_gateway()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_a_page_can_be_followed_from_top_to_bottom(page, reader):
    for block in examples(page):
        reader.follow(block)


def test_the_readmes_example_goes_to_both_embedded_models_and_they_stop_with_the_gateway(capsys):
    start, example, *_ = blocks("README.md")
    assert start.commands[0].partition("#")[0].strip() == "uv run proberoute serve"
    with serving(OMP_NUM_THREADS="1") as (process, url, banner):
        exec(example.text.replace(f"{GATEWAY}/v1", url), {})
        children = psutil.Process(process.pid).children()
    printed = capsys.readouterr().out
    assert re.findall(r"^(\w+) routed ", printed, re.MULTILINE) == ["cheap", "strong"]
    assert "Paris" in printed and "nominal" in banner
    assert children and not psutil.wait_procs(children, timeout=20)[1]


@pytest.mark.parametrize("page", PAGES)
def test_commands_that_are_not_run_still_parse(page):
    for line in (line for block in blocks(page) if not is_run(block) for line in block.commands):
        if found := re.search(r"(?:^|uv run |-- )proberoute (.*)", line):
            command, words = get_command(app), shlex.split(found[1], comments=True)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("proberoute", words)


@pytest.mark.parametrize("pattern", NOT_RUN)
def test_no_excuse_outlives_its_example(pattern):
    assert any(re.search(pattern, block.text, re.MULTILINE) for page in PAGES for block in blocks(page))
