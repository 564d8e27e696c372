"""A worker's part in learning: serve the version that the store names, and start a fit when one is due."""

import asyncio
import os
import pickle
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from proberoute.engine.logs import log
from proberoute.engine.route import Route
from proberoute.learn.monitor.ledger import Ledger
from proberoute.learn.versions import FitJob, load_version, router_of
from proberoute.probes.errors import ProberouteError
from proberoute.store.clock import DAY_S
from proberoute.store.database import StoreError
from proberoute.store.learning import claim_fitting
from proberoute.store.store import Store

FITTER = (sys.executable, "-P", "-W", "ignore", "-m", "proberoute.learn.fitter")
CLAIM_S = 10  # after which another process takes over from one that died
RETRY_S = 30
_FOLDER = "proberoute-encodings-"
_HEAD_START_S = 3  # for the process that fitted last, since it has the encodings


class Learner:
    _fitting: asyncio.Task[None] | None = None  # in this whole process, since one fit takes a core

    def __init__(self, route: Route, ledger: Ledger, store: Store, serve: Callable[[Route], None]) -> None:
        """Blocks to load the version in use."""
        self._first, self._ledger, self._store, self._serve = route, ledger, store, serve
        self.job = FitJob(route.config, route.reference.name, route.name, ledger.evidence)
        self._name = uuid.uuid4().hex
        self._load_after = self._fit_after = 0.0
        self._failed_fits = 0
        self._own_fit: asyncio.Task[None] | None = None
        self._encodings: tempfile.TemporaryDirectory[str] | None = None  # of the labels, from fit to fit
        self._encoded_at = 0.0
        self._switch(*self._load(self._wanted))

    async def tick(self) -> None:
        now = time.monotonic()
        if self._wanted != self.version and now >= self._load_after:
            self._switch(*await asyncio.to_thread(self._load, self._wanted))
        learning = self._ledger.learning
        if not learning or (Learner._fitting and not Learner._fitting.done()):
            return
        if (
            not (learning.is_labelling or learning.is_fit_due)
            or now > self._encoded_at + self._first.config.text_days * DAY_S
        ):
            self._forget_encodings()  # they reveal much of the text, so they must not outlive it
        if learning.is_fit_due and now >= self._fit_after:
            Learner._fitting = self._own_fit = asyncio.create_task(self._fit())
        elif learning.fitted_at and not (learning.is_fit_due or self._encodings):
            self._fit_after = max(self._fit_after, now + _HEAD_START_S)

    async def aclose(self) -> None:
        if self._own_fit:
            self._own_fit.cancel()
            await asyncio.wait([self._own_fit])
        self._forget_encodings()

    @property
    def _wanted(self) -> int:
        return self._ledger.learning.version if self._ledger.learning else 0

    def _load(self, version: int) -> tuple[int, Route]:
        """When in doubt, pay: if a version cannot be loaded, the reference answers."""
        route = self._first
        if version:
            try:
                with self._store.database.transaction() as connection:
                    probe = load_version(
                        connection, self._ledger.evidence, version, route.router.probe.server
                    )
                router = router_of(route.config, route.reference.name, probe)
                probe.predict(["Warm up."])
                return version, route.decided_by(router)
            except ProberouteError as error:
                self._load_after = time.monotonic() + RETRY_S
                log("version_refused", route=route.name, version=version, error=str(error))
        return 0, route.decided_by(None)

    def _switch(self, version: int, route: Route) -> None:
        self.version = version
        self._ledger.follow(route)
        self._serve(route)
        if version:
            log("version_serving", route=route.name, version=version, probe=route.router.probe.version)

    async def _fit(self) -> None:
        if not await self._claim(CLAIM_S):
            return
        route, started = self._first, time.monotonic()
        pipe = asyncio.subprocess.PIPE
        try:
            variables = os.environ | {"PROBEROUTE_CACHE": self._encodings_folder(), "OMP_NUM_THREADS": "1"}
            # In a session of its own, a terminal's signals miss it. It ends when its input does.
            process = await asyncio.create_subprocess_exec(
                *FITTER, stdin=pipe, stdout=pipe, env=variables, start_new_session=True
            )
        except OSError as error:
            self._note_failure(str(error))
            return
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps(self.job))
            ended = asyncio.ensure_future(process.wait())
            while not (await asyncio.wait([ended], timeout=CLAIM_S / 4))[0]:
                await self._claim(CLAIM_S)
            said = (await process.stdout.read()).decode(errors="replace").strip()
            if process.returncode:
                self._note_failure(said or f"the fitting process ended with status {process.returncode}")
            else:
                self._failed_fits = 0
                log("fitted", route=route.name, seconds=round(time.monotonic() - started, 1), result=said)
            await self._ledger.sync()
        finally:
            process.stdin.close()
            await process.wait()
            await self._claim(0)

    def _encodings_folder(self) -> str:
        if not self._encodings:
            oldest = time.time() - self._first.config.text_days * DAY_S
            for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER}*"):  # left by a killed gateway
                with suppress(OSError):
                    if folder.lstat().st_uid == os.getuid() and folder.lstat().st_mtime < oldest:
                        shutil.rmtree(folder)
            self._encodings, self._encoded_at = tempfile.TemporaryDirectory(prefix=_FOLDER), time.monotonic()
        return self._encodings.name

    def _forget_encodings(self) -> None:
        if self._encodings:
            self._encodings.cleanup()
            self._encodings = None

    def _note_failure(self, error: str) -> None:
        self._fit_after = time.monotonic() + RETRY_S * 2 ** min(self._failed_fits, 7)
        self._failed_fits += 1
        log("fit_failed", route=self._first.name, error=error)

    async def _claim(self, seconds: float) -> bool:
        terms = self._ledger.evidence, self._name, (now := time.time()), now + seconds
        with suppress(StoreError):
            return await self._store.write(lambda connection: claim_fitting(connection, *terms))
        return False
