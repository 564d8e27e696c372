import pytest
import stamina

from tests.lab.collect.rig import running_rig


@pytest.fixture
def rig(tmp_path):
    with running_rig(tmp_path) as rig, stamina.set_testing(True, attempts=100, cap=True):
        yield rig
