import pytest

from tests.lab.collect.rig import running_rig


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr("proberoute.lab.collect.caller.FIRST_RETRY_S", 0)
    with running_rig(tmp_path) as rig:
        yield rig
