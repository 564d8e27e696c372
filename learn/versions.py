"""Learned probes: in the store, as a folder, and as a router over the backends that they know."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection

from proberoute.probes.engines.vllm import EncoderServer
from proberoute.probes.errors import ProbeError
from proberoute.probes.folder import load_probe, save_probe
from proberoute.probes.probe import Probe
from proberoute.router.config import RouterConfig
from proberoute.router.router import Router
from proberoute.store.learning import KEPT_VERSIONS, add_version, read_version

_FILES = "probe.json", "probe.safetensors"


@dataclass(frozen=True)
class FitJob:
    """What the gateway tells the process that fits."""

    config: RouterConfig  # the route's own
    reference: str
    route: str
    evidence: str


def router_of(config: RouterConfig, reference: str, probe: Probe) -> Router:
    known = [each.model_copy(update={"head": None}) for each in config.backends if each.name in probe.heads]
    verify = False if config.verify is False else None  # plans are used once they are proven, and no sooner
    return Router.of(config.among(known).model_copy(update={"reference": reference, "verify": verify}), probe)


def save_version(connection: Connection, evidence: str, number: int, probe: Probe) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_probe(probe, Path(folder))
        add_version(connection, evidence, number, *(Path(folder, name).read_bytes() for name in _FILES))


def load_version(
    connection: Connection, evidence: str, number: int, server: EncoderServer | None = None
) -> Probe:
    if (contents := read_version(connection, evidence, number)) is None:
        raise ProbeError(f"there is no version {number}; the newest {KEPT_VERSIONS} are kept")
    with tempfile.TemporaryDirectory() as folder:
        for name, content in zip(_FILES, contents, strict=True):
            Path(folder, name).write_bytes(content)
        return load_probe(Path(folder), server)
