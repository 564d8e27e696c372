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
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from proberoute.engine.logs import log, writing_logs
from proberoute.probes.errors import ConfigError, ProberouteError
from proberoute.router.keys import client_keys
from proberoute.server.gate import SharedRates
from proberoute.server.metrics import SHARED_FOLDER_VARIABLE
from proberoute.server.process.banner import banner
from proberoute.server.process.running import (
    Hangups,
    ReadConfig,
    describe,
    exit_on_sigterm,
    first_setup,
    log_reloaded,
)
from proberoute.server.process.serving import Server, Switch, bound_socket
from proberoute.server.service import Service
from proberoute.server.setup import Setup

_RETRY_S = 5  # between attempts to start a worker that cannot load


def run_workers(
    count: int, read_config: ReadConfig, reserved: socket.socket, hangups: Hangups, note: str | None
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
            _order(workers, setup)
            bound_socket(*address).close()  # or we would share the port with a gateway that started since
            _order(workers, True)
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
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_work, args=(theirs, address), daemon=True
        )
        # The child inherits the mask, so a SIGHUP to the whole group is the parent's alone.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        self.process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        theirs.close()

    def answer(self) -> str | None:
        """What went wrong, if anything."""
        try:
            problem: str | None = self.pipe.recv()
        except (EOFError, OSError):
            return "a worker ended while it was loading; the machine may be short of memory"
        return problem


def _order(workers: list[Worker], message: Setup | bool) -> None:
    """A Setup is to be loaded. Then True has them serve it, and False has them drop it."""
    for worker in workers:
        with suppress(OSError):  # its answer will say so
            worker.pipe.send(message)
    if problems := [problem for worker in workers if (problem := worker.answer())]:
        raise ProberouteError(problems[0])


def _reload(workers: list[Worker], read_config: ReadConfig, in_use: Setup) -> Setup:
    living = [worker for worker in workers if worker.process.is_alive()]
    try:
        setup = Setup.of(read_config(), in_use.needs_keys)
        _order(living, setup)
    except Exception as error:  # whatever went wrong, the gateway goes on
        setup, problem = in_use, describe(error)
    with suppress(ProberouteError):  # one that has just died is replaced, with this setup
        _order(living, setup is not in_use)
    if setup is in_use:
        log("reload_refused", error=problem)
    else:
        log_reloaded(setup)
    return setup


def _replace(dead: Worker, new: Worker, setup: Setup) -> None:
    log("worker_ended", pid=dead.process.pid, exit_code=dead.process.exitcode)
    mark_process_dead(dead.process.pid)  # type: ignore[no-untyped-call]  # its counters stay in the sums
    try:
        _order([new], setup)
        _order([new], True)
    except ProberouteError as error:
        log("worker_cannot_start", error=str(error))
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
            Server(service, bound_socket(*address, shared=True)).run_beside(follow_parent)
        except ConfigError as error:
            pipe.send(str(error))
