"""Several processes on one port. Their parent serves nothing: it reloads them and replaces the dead.

To change setup, the parent sends it to every worker, and then tells all of them whether all could load it.
"""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from proberoute.engine.logs import log, writing_logs
from proberoute.probes.errors import ConfigError, ProberouteError
from proberoute.router.config import RouterConfig
from proberoute.router.keys import client_keys
from proberoute.server.metrics import SHARED_FOLDER_VARIABLE
from proberoute.server.process.banner import banner
from proberoute.server.process.listening import bound_socket
from proberoute.server.process.reloading import Hangups, describe, log_reloaded, logging_failure
from proberoute.server.process.serving import Switch, exit_on_sigterm, first_setup, serve
from proberoute.server.rates import SharedRates
from proberoute.server.service import Service
from proberoute.server.setup import Setup

_RETRY_S = 5  # between attempts to start a worker that cannot load


def run_workers(
    count: int,
    read_config: Callable[[], RouterConfig],
    reserved: socket.socket,
    hangups: Hangups,
    note: str | None = None,
) -> None:
    if sys.platform != "linux":
        raise ConfigError("--workers needs Linux, whose kernel shares a port evenly between processes")
    setup = first_setup(read_config, reserved)
    address = reserved.getsockname()[:2]
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // count)))
    with tempfile.TemporaryDirectory(prefix="proberoute-") as folder, writing_logs():
        os.environ[SHARED_FOLDER_VARIABLE] = folder
        workers: list[Worker] = []
        try:
            workers += (Worker(address) for _ in range(count))
            _require(workers, setup)
            bound_socket(*address).close()  # or we would share the port with a gateway that started since
            _require(workers, True)
            print(banner(setup, reserved, note), flush=True)
            while True:
                if hangups.wait(0.5):
                    setup = _reload(workers, read_config, setup)
                for at, worker in enumerate(workers):
                    if not worker.process.is_alive():
                        workers[at] = Worker(address)
                        _replace(worker, workers[at], setup)
        except KeyboardInterrupt:
            pass
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the workers get a second Ctrl-C too, and quit
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.process.join()


class Worker:
    def __init__(self, address: tuple[str, int]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_work, args=(theirs, address), daemon=True
        )
        # The child inherits the mask, so a SIGHUP to the whole group is the parent's alone.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        self.process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        theirs.close()

    def tell(self, message: Setup | bool) -> None:
        with suppress(OSError):  # `problem` reports it
            self._pipe.send(message)

    def problem(self) -> str | None:
        try:
            answer: str | None = self._pipe.recv()
        except (EOFError, OSError):
            return "a worker ended while it was loading; the machine may be short of memory"
        return answer


def _ask(workers: list[Worker], message: Setup | bool) -> str | None:
    for worker in workers:
        worker.tell(message)
    return next(filter(None, [worker.problem() for worker in workers]), None)


def _require(workers: list[Worker], message: Setup | bool) -> None:
    if problem := _ask(workers, message):
        raise ProberouteError(problem)


def _reload(workers: list[Worker], read_config: Callable[[], RouterConfig], in_use: Setup) -> Setup:
    living = [worker for worker in workers if worker.process.is_alive()]
    with logging_failure("reload_refused"):
        setup = Setup.of(read_config(), in_use.needs_keys)
        _require(living, setup)
        _ask(living, True)  # one that has just died is replaced with this setup
        log_reloaded(setup)
        return setup
    _ask(living, False)
    return in_use


def _replace(dead: Worker, new: Worker, setup: Setup) -> None:
    log("worker_ended", pid=dead.process.pid, exit_code=dead.process.exitcode)
    mark_process_dead(dead.process.pid)  # type: ignore[no-untyped-call]  # its counters stay in the sums
    with logging_failure("worker_cannot_start"):
        _require([new], setup)
        _require([new], True)
        return
    new.process.kill()
    time.sleep(_RETRY_S)


def _work(pipe: Connection, address: tuple[str, int]) -> None:
    exit_on_sigterm()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until uvicorn takes it
    service = Service(client_keys(), SharedRates(Path(os.environ[SHARED_FOLDER_VARIABLE], "rates")))

    def take_orders(switch: Switch) -> None:
        """Until the next commit or refusal, which the caller answers."""
        prepared = None
        while isinstance(message := pipe.recv(), Setup):
            try:
                prepared = service.prepare(message)
            except Exception as error:
                pipe.send(describe(error))
            else:
                pipe.send(None)
        switch(prepared if message else None)

    def follow_parent(switch: Switch) -> None:
        with suppress(EOFError, OSError):
            while True:
                pipe.send(None)
                take_orders(switch)
        os.kill(os.getpid(), signal.SIGTERM)  # the parent was killed, so drain and go

    with suppress(EOFError, OSError), writing_logs():
        take_orders(service.switch)
        try:
            serve(service, bound_socket(*address, shared=True), follow_parent)
        except ConfigError as error:
            pipe.send(str(error))
