"""Opening the store: where it lies, its migrations, and what its errors say."""

import hashlib
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from proberoute.probes.errors import ConfigError
from proberoute.router.config import load_config
from proberoute.router.presets import pair_config
from proberoute.router.store_config import StoreConfig
from proberoute.store.database import Database, StoreError
from proberoute.store.schema import REVISION, metadata
from proberoute.store.store import Store
from tests.store.postgres import PASSWORD

BACKENDS = "backends: [{name: a, base_url: 'http://127.0.0.1:1/v1', model: m}]\n"


def opened(url, work=lambda connection: None):
    with closing(Database(StoreConfig(url=url))) as database, database.transaction() as connection:
        return work(connection)


def config_at(path, more="", backends=BACKENDS):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(backends + more)
    return load_config(path)


def test_gateways_that_start_together_migrate_to_the_tables_that_the_code_uses(store_url):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(opened, [store_url] * 4))

    def differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": "proberoute_version"})
        return context.get_current_revision(), compare_metadata(context, metadata)

    assert opened(store_url, differences) == (REVISION, [])


def test_a_newer_store_and_another_kind_of_file_are_left_alone(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    opened(
        url, lambda connection: connection.execute(text("UPDATE proberoute_version SET version_num = 'x'"))
    )
    with pytest.raises(StoreError, match="newer proberoute"):
        opened(url)
    (other := tmp_path / "notes.txt").write_text("My notes. " * 100)
    with pytest.raises(StoreError, match="not a database"):
        opened(f"sqlite:///{other}")
    assert other.read_text() == "My notes. " * 100


def test_each_config_has_a_private_store_of_its_own_outside_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBEROUTE_DATA", str(tmp_path / "data"))
    configs = [config_at(tmp_path / name / "router.yaml") for name in ("one", "two")]
    configs += [pair_config("gpt-5-mini", "gpt-5"), pair_config("gpt-5-nano", "gpt-5")]
    files = [Database(config.store).file for config in configs]
    assert len(set(files)) == 4
    assert {file.parent for file in files} == {tmp_path / "data"}
    monkeypatch.chdir(tmp_path / "two")
    assert Database(load_config(Path("../one/router.yaml")).store).file == files[0]

    def modes(_):
        return [stat.S_IMODE(file.stat().st_mode) for file in files[0].parent.iterdir()]

    assert opened(configs[0].store.resolved_url(), modes) == [0o600] * 3


CAPS = "caps: {total: {day_usd: 1}}\n"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Which store a gateway with this config uses."""
    monkeypatch.setenv("PROBEROUTE_DATA", str(tmp_path / "data"))

    def served(config):
        with closing(Store(config, Mock())) as store:
            assert store.writer.problem is None
            return store.database.file

    return served


def test_a_default_store_is_named_as_in_the_first_release(tmp_path, served):
    path = tmp_path / "router.yaml"
    file = tmp_path / "data" / f"router-{hashlib.sha256(bytes(path)).hexdigest()[:12]}.db"
    opened(f"sqlite:///{file}")
    served(config_at(tmp_path / "copy.yaml", CAPS))
    assert served(config_at(path, CAPS)) == file


def test_a_default_store_follows_a_config_that_moves_and_is_not_left_to_the_next_one_there(tmp_path, served):
    file = served(config_at(old := tmp_path / "old" / "router.yaml"))
    new = Path(shutil.move(old, tmp_path / "gateway.yaml"))
    assert served(load_config(new)) == file
    assert served(config_at(new, backends=BACKENDS.replace("model: m", "model: n"))) == file
    assert served(config_at(old, backends=BACKENDS.replace(":1/", ":2/"))) != file


@pytest.mark.parametrize("from_inside", [False, True])
def test_a_default_store_follows_a_link_that_moves(tmp_path, monkeypatch, served, from_inside):
    link, files = tmp_path / "app" / "current", set()
    for release in (1, 2, 3):
        config_at(tmp_path / f"app/releases/{release}/router.yaml", CAPS.replace("1", str(release)))
        link.unlink(missing_ok=True)
        link.symlink_to(f"releases/{release}")
        monkeypatch.chdir(link)
        files.add(served(load_config(Path("router.yaml") if from_inside else link / "router.yaml")))
    assert len(files) == 1


def test_of_configs_with_the_same_backends_only_a_copy_with_caps_shares_a_store(
    tmp_path, monkeypatch, served
):
    settings = ["", "", CAPS, CAPS.replace("1", "2")]
    files = [served(config_at(tmp_path / f"{at}/router.yaml", more)) for at, more in enumerate(settings)]
    assert len(set(files)) == 4
    assert served(config_at(tmp_path / "copy.yaml", CAPS)) == files[2]
    monkeypatch.setenv("PROBEROUTE_API_KEYS", "another-team")
    assert served(config_at(tmp_path / "theirs.yaml", CAPS)) not in files


def test_a_relative_file_starts_at_the_config_which_outranks_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBEROUTE_STORE", "postgres://me:secret@db/routes")
    assert (
        Database(config_at(tmp_path / "a.yaml", "store: sqlite:///my 100%.db").store).file
        == tmp_path / "my 100%.db"
    )
    assert Database(config_at(tmp_path / "a.yaml", "store:").store).name == "postgresql://db/routes"


@pytest.mark.parametrize(
    "setting",
    [
        "store: mysql://me:secret@db/routes",
        "store: postgresql://me:top@secret@db/routes",
        "store: postgresql://me:secret/routes",
        "store: 'sqlite:///:memory:'",
        "store: off",
        "caps: {keys: {sk-secret: {day_usd: -1}}}",
        "caps: {keys: {12345678: {day_usd: 1}}}",
        "capture: {sample_rate: 10}",
        "loss_header: {min: 0.02}",
        "loss_header: {max: 0.02}\npolicy: {threshold: 0.5}",
    ],
)
def test_a_wrong_setting_is_named_without_its_secret(tmp_path, setting):
    with pytest.raises(ConfigError, match=setting.partition(":")[0]) as refusal:
        Database(config_at(tmp_path / "router.yaml", setting).store)
    assert "secret" not in str(refusal.value).replace(str(tmp_path), "")


def test_a_wrong_password_is_reported_but_not_shown(postgres):
    with pytest.raises(StoreError, match="authentication failed") as refusal:
        opened(f"postgresql://gateway:wrong-secret@127.0.0.1:{postgres.port}/postgres")
    assert "secret" not in str(refusal.value)


def test_a_user_who_may_not_make_tables_is_told_what_to_do(postgres):
    with psycopg.connect(url := postgres.new_database()) as owner:
        owner.execute(f"CREATE USER guest PASSWORD '{PASSWORD}'; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with pytest.raises(StoreError, match="OWNER TO"):
        opened(url.replace("gateway:", "guest:"))


@pytest.mark.parametrize("lost", ["store.db", "store.db-wal"])
def test_a_write_to_a_file_that_was_deleted_meanwhile_is_not_acknowledged(tmp_path, lost):
    with (
        closing(Database(StoreConfig(url=f"sqlite:///{tmp_path}/store.db"))) as database,
        pytest.raises(StoreError, match="deleted"),
        database.transaction() as connection,
    ):
        connection.execute(text("INSERT INTO pins VALUES ('key', 'origin', 0)"))
        (tmp_path / lost).unlink()
