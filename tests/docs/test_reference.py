"""The manual names everything that the product has, and nothing that it lacks."""

import os
import re
from typing import get_args

import pytest
from pydantic import BaseModel

from proberoute.router.config import RouterConfig
from proberoute.server.metrics import REASONS
from proberoute.store.schema import requests
from scripts.build_reference import generated_pages
from tests.docs.pages import PAGES, ROOT, anchors, blocks, code_spans, links

ROOMS = ("probes", "router", "backends", "store", "engine", "learn", "savings", "server", "lab", "cli")
FOLDERS = "|".join([*ROOMS, "benchmarks", "deploy", "docs", "scripts", "tests", r"\.ci"])
CONFIGURATION = "docs/configuration.md"


def linked(page):
    """The files that a page links to, each with its anchor."""
    for target in links(page):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield os.path.normpath(os.path.join(page, "..", path)) if path else page, anchor  # noqa: PTH118


def config_keys(annotation, seen):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel) and annotation not in seen:
        seen.add(annotation)
        for name, field in annotation.model_fields.items():
            yield name
            yield from config_keys(field.annotation, seen)
    for part in get_args(annotation):
        yield from config_keys(part, seen)


def sources(*folders):
    return "\n".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))


def test_the_lists_of_commands_metrics_and_alerts_are_up_to_date():
    for path, text in generated_pages().items():
        assert path.read_text() == text, "run `python -m scripts.build_reference`"


def test_every_reason_and_every_column_of_a_record_is_explained():
    assert not {*REASONS} - {*code_spans("docs/http-api.md")}
    assert not {*requests.c.keys()} - {*code_spans("docs/store.md")}


def test_every_config_key_is_on_the_configuration_page():
    keys = set(config_keys(RouterConfig, set()))
    assert {"backends", "cache_write", "day_usd"} <= keys
    assert not keys - {span.removesuffix(":") for span in code_spans(CONFIGURATION)}


def test_every_environment_variable_is_on_the_configuration_page():
    variables = set(re.findall(r"PROBEROUTE_[A-Z_]+", sources(*ROOMS)))
    assert variables == {span for span in code_spans(CONFIGURATION) if span.startswith("PROBEROUTE_")}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for path, anchor in linked(page):
        assert (ROOT / path).is_file(), path
        assert not anchor or anchor in anchors(path), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_the_files_and_modules_that_a_page_names_exist(page):
    text = "\n".join([*code_spans(page), *(line for block in blocks(page) for line in block.commands)])
    paths = re.findall(rf"(?<!\S)(?<!kubectl exec )((?:{FOLDERS})/[\w./*-]*)", text)
    modules = re.findall(rf"-m ((?:{FOLDERS})\.[\w.]+)", text)
    named = {*paths, *(module.replace(".", "/") + "*" for module in modules)} - {"deploy/.env"}
    assert not {path for path in named if not any(ROOT.glob(path))}


def test_every_page_is_listed_in_the_readme_or_the_benchmarks_index():
    listed = {path for index in ("README.md", "docs/benchmarks/README.md") for path, _ in linked(index)}
    assert set(PAGES) - listed <= {"README.md"}


def test_the_pages_that_the_code_names_exist():
    named = set(re.findall(r"\bdocs/[\w/-]+\.(?:md|png)", sources(*ROOMS, "benchmarks", "deploy", "scripts")))
    assert named and not {path for path in named if not (ROOT / path).exists()}


def test_every_benchmark_that_can_be_run_is_named_by_a_page():
    manual = "".join((ROOT / page).read_text() for page in PAGES)
    runnable = re.findall(r"python -m (benchmarks\.\w+)", sources("benchmarks"))
    assert runnable and not {name for name in runnable if name not in manual}
