"""A route's learned versions, for the `versions` command."""

import time
from pathlib import Path

from sqlalchemy import Connection

from proberoute.learn.standing import standing_of
from proberoute.learn.versions import load_version
from proberoute.probes.errors import ConfigError
from proberoute.probes.folder import save_probe
from proberoute.router.course import Course
from proberoute.store.learning import KEPT_VERSIONS
from proberoute.store.reading import utc
from proberoute.store.spot_checks import changing, latest_watches


class History:
    def __init__(self, connection: Connection, route: str) -> None:
        learning = {name: found for name, found in latest_watches(connection).items() if found[1].course}
        if route not in learning:
            fix = f"give --route as one of {', '.join(learning)}" if learning else "serve with --learn USD"
            raise ConfigError(f"the route {route!r} has learned nothing in this store; {fix}")
        self._connection, self._route = connection, route
        self._evidence, self._watch = learning[route]

    @property
    def _course(self) -> Course:
        assert self._watch.course
        return self._watch.course

    def as_text(self) -> str:
        lines = [f"{'time':20}  version  {'event':11}  labels  proven saving"] * bool(self._course.events)
        lines += [
            f"{utc(each.time)}  {each.version:7}  {each.kind.replace('_', ' '):11}  "
            f"{each.labels:6,}  {each.saving:13.0%}"
            for each in self._course.events
        ]
        return "\n".join([*lines, *[""] * bool(lines), standing_of(self._watch, {}).sentence])

    def change(self, connection: Connection, version: int | None) -> None:
        """Roll back to a version, or with None, resume. Every replica follows within seconds."""
        if version:
            self._require(version)
        now = time.time()
        with changing(connection, self._evidence, self._route, self._watch, now) as self._watch:
            if version is None:
                self._course.is_held = False
            else:
                self._course.roll_back(version, now)
            self._course.review(self._watch.findings, now)

    def write_out(self, version: int | None, folder: Path) -> str:
        version = self._require(version or self._course.version)
        save_probe(probe := load_version(self._connection, self._evidence, version), folder)
        return (
            f"Wrote version {version} to {folder}. To serve it as `probe:`, remove `learn:`, "
            f"and keep only the backends {', '.join(probe.heads)}, with {probe.heads[0]} as the reference."
        )

    def _require(self, version: int) -> int:
        newest = self._course.newest
        if not max(newest - KEPT_VERSIONS, 0) < version <= newest:
            kept = (
                f"choose from {max(newest - KEPT_VERSIONS, 0) + 1} to {newest}"
                if newest
                else "none is proven yet"
            )
            raise ConfigError(f"there is no version {version or 'in use'}; {kept}")
        return version
