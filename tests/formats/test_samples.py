"""What an earlier version wrote still opens, with nothing lost. Never remake a sample to pass these."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import sqlalchemy as sa
from alembic import command as alembic
from alembic.config import Config
from polars.testing import assert_frame_equal

from proberoute.lab.collect.journal import Journal
from proberoute.probes.folder import load_probe, save_probe
from proberoute.server.checkup import check_setup
from tests.formats.readings import CALL_WITH_LOGPROBS, COLLECT, KEPT, SAMPLES, command, predicted, reported
from tests.server.rig import Loop


@pytest.fixture(params=sorted(SAMPLES.iterdir()), ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """Works on a copy, since opening may migrate it."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "sample"))
    return json.loads(Path("expected.json").read_text())


def assert_holds(found, wanted, **tolerance):
    """A later version may add keys."""
    if isinstance(wanted, dict):
        for key in wanted:
            assert_holds(found[key], wanted[key], **tolerance)
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_holds(*pair, **tolerance)
    else:
        assert found == (pytest.approx(wanted, **tolerance) if isinstance(wanted, float) else wanted)


def rows_of(file):
    with closing(sqlite3.connect(file)) as database:
        database.row_factory = sqlite3.Row
        names = [
            row["name"] for row in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        ]
        return {name: list(map(dict, database.execute(f"SELECT * FROM {name} ORDER BY 1"))) for name in names}


def test_a_probe_folder_predicts_as_it_did(expected):
    assert {"p_success", "p_answer_right", "p_always_right"} <= expected["predicted"][0].keys()
    assert_holds(predicted("probe"), expected["predicted"], rel=0.02, abs=0.02)  # engines differ a little


def test_a_probe_folder_is_read_whole(expected):
    save_probe(load_probe(Path("probe")), Path("again"))
    cards = [json.loads(Path(folder, "probe.json").read_text()) for folder in ("again", "probe")]
    assert_holds(cards[0], {key: cards[1][key] for key in cards[1].keys() - {"checksum", "format_version"}})
    again, before = (
        safetensors.numpy.load_file(f"{folder}/probe.safetensors") for folder in ("again", "probe")
    )
    for name, array in before.items():
        np.testing.assert_array_equal(again[name], array)


def test_collect_pays_for_nothing_that_its_journal_kept(expected):
    assert all(rows_of("results.answers.sqlite").values())
    before, config = pl.read_csv("results.csv"), Path("router.yaml")
    Path("results.csv").unlink()
    loop = Loop()
    backend = loop.backend("any")
    config.write_text(config.read_text().replace("http://127.0.0.1:8001/v1", backend.url))
    command(*COLLECT)
    loop.run(backend.stop())

    assert not backend.seen
    assert_frame_equal(pl.read_csv("results.csv").select(before.columns), before)
    with closing(Journal(Path("results.answers.sqlite"))) as journal:
        assert journal.get(CALL_WITH_LOGPROBS) == KEPT
        assert journal.spent_usd() == pytest.approx(expected["spent_usd"])


def test_a_store_keeps_every_row_and_gives_the_same_report(expected):
    before = rows_of("store.db")
    del before["proberoute_version"]
    assert all(before.values())
    assert_holds(reported("store.db"), expected["report"])
    assert_holds(after := rows_of("store.db"), before)
    assert {row["route"] for row in after["requests"] + after["spot_checks"]} == {"auto"}


def test_check_leaves_an_older_store_for_its_own_release_to_use(expected, monkeypatch):
    monkeypatch.setenv("PROBEROUTE_STORE", f"sqlite:///{Path('store.db').resolve()}")
    before = rows_of("store.db")
    (store,) = (each for each in check_setup(Path("router.yaml")) if each.subject == "store")
    assert store.ok and "back it up" in store.detail and rows_of("store.db") == before


def test_the_same_rows_give_the_same_report_in_postgresql(expected, postgres):
    url, before = postgres.new_database(), rows_of("store.db")
    (version,) = before.pop("proberoute_version")
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as connection:  # the tables as that version made them
        settings = Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "proberoute.store:migrations")
        alembic.upgrade(settings, version["version_num"])
        for name, rows in before.items():
            connection.execute(sa.table(name, *map(sa.column, rows[0])).insert(), rows)
    assert_holds(reported(url), expected["report"])
    with engine.begin() as connection:
        for name in ("requests", "spot_checks"):
            routes = connection.scalars(sa.text(f"SELECT route FROM {name}")).all()
            assert routes == ["auto"] * len(before[name])
