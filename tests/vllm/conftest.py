import pytest

from proberoute.probes.folder import save_probe
from tests.server.conftest import http, loop, predict, start  # noqa: F401
from tests.vllm.recordings import RecordedEncoder, two_layer_probe


@pytest.fixture(scope="session")
def probe_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm") / "probe"
    save_probe(two_layer_probe(), folder)
    return folder


@pytest.fixture
def served(loop):  # noqa: F811
    """Starts mock servers, and stops them after the test."""
    mocks = []

    def serve(mock):
        loop.run(mock.start())
        mocks.append(mock)
        return mock

    yield serve
    for mock in mocks:
        loop.run(mock.stop())


@pytest.fixture
def recorded(served):
    return served(RecordedEncoder("encoder"))
