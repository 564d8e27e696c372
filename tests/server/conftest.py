from functools import cache

import pytest

from proberoute.router.config import parse_config
from proberoute.router.router import Router
from tests.probes.planted import planted_probe
from tests.server.rig import Loop, Rig, new_http_client, settings_for


@pytest.fixture(scope="session")
def loop():
    return Loop()


@pytest.fixture(scope="session")
def probe_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway") / "probe"
    planted_probe(folder)
    return folder


@pytest.fixture(scope="session")
def predict(loop, probe_folder):
    """The real encoder, loaded once for every gateway."""
    settings = settings_for(probe_folder, [loop.backend("cheap"), loop.backend("strong")])
    probe = Router.from_config(parse_config(settings, "test")).probe
    remembered = cache(probe.predict)
    return lambda texts, instructions=(): remembered(tuple(texts))


@pytest.fixture(scope="session")
def http():
    with new_http_client() as client:
        yield client


@pytest.fixture
def start(loop, http, probe_folder, predict):
    """Starts a gateway with some settings changed."""
    rigs = []

    def start(probe=probe_folder, predict=predict, **settings):
        rigs.append(Rig(loop, http, probe, predict, **settings))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.close()


@pytest.fixture
def rig(start):
    return start()
