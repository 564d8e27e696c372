"""Learned probes: in the store, as routers, and as the `versions` command shows and changes them."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection

from proberoute.learn.monitor.learning import Learning
from proberoute.learn.monitor.state import MonitorState, changing
from proberoute.probes.engines.vllm import EncoderServer
from proberoute.probes.errors import ConfigError, ProbeError
from proberoute.probes.folder import load_probe, save_probe
from proberoute.probes.probe import Probe
from proberoute.router.config import RouterConfig
from proberoute.router.router import Router
from proberoute.store.learning import KEPT_VERSIONS, add_version, latest_watches, read_version
from proberoute.store.reading import utc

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


class History:
    """Of one route, for the models that served it last."""

    def __init__(self, connection: Connection, route: str) -> None:
        rows = {name: row for name, row in latest_watches(connection).items() if row.learning}
        if route not in rows:
            fix = f"give --route as one of {', '.join(rows)}" if rows else "serve with --learn USD"
            raise ConfigError(f"the route {route!r} has learned nothing in this store; {fix}")
        self._connection, self._route, self._evidence = connection, route, rows[route].evidence
        self._state = MonitorState.of(rows[route])

    @property
    def _learning(self) -> Learning:
        assert self._state.learning
        return self._state.learning

    def in_use(self, config: RouterConfig, server: EncoderServer | None) -> tuple[Router | None, str]:
        """The router that the gateway decides by, or None where the reference answers; and why, in words."""
        version, findings = self._learning.version, self._state.findings
        words = self._learning.in_words(findings, time.time())
        if not version or findings.is_broken:
            return None, words
        probe = load_version(self._connection, self._evidence, version, server)
        return router_of(config, probe.heads[0], probe), words

    def as_text(self) -> str:
        lines = [
            f"{utc(each.time)}  {each.version:7}  {each.kind.replace('_', ' '):11}  "
            f"{each.labels:6,}  {each.saving:13.0%}"
            for each in self._learning.events
        ]
        table = [f"{'time':20}  version  {'event':11}  labels  proven saving", *lines, ""] if lines else []
        return "\n".join([*table, self._learning.in_words(self._state.findings, time.time())])

    def change(self, connection: Connection, version: int | None) -> None:
        """Roll back to a version, or with None, resume. Every replica follows within seconds."""
        if version:
            self._require(version)
        now = time.time()
        with changing(connection, self._evidence, self._route, self._state, now) as self._state:
            if version is None:
                self._learning.is_paused = False
            else:
                self._learning.roll_back(version, now)
            self._learning.review(self._state.findings, now)

    def write_out(self, version: int | None, folder: Path) -> str:
        self._require(version := version or self._learning.version)
        save_probe(probe := load_version(self._connection, self._evidence, version), folder)
        return (
            f"Wrote version {version} to {folder}. To serve it as `probe:`, remove `learn:`, "
            f"and keep only the backends {', '.join(probe.heads)}, with {probe.heads[0]} as the reference."
        )

    def _require(self, version: int) -> None:
        newest = self._learning.newest
        if not (oldest := max(newest - KEPT_VERSIONS, 0) + 1) <= version <= newest:
            kept = f"choose from {oldest} to {newest}" if newest else "none is proven yet"
            raise ConfigError(f"there is no version {version or 'in use'}; {kept}")
