"""One JSON object a line, on standard error. Never a key or a prompt."""

import asyncio
import logging
import os
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import orjson

from proberoute.backends.errors import HttpError
from proberoute.probes.errors import EncoderError

# A thread does the writing. If nothing reads the log, old lines are lost and requests go on.
_lines: deque[bytes] = deque(maxlen=5000)
_WHOLE_WRITE = 4096  # a pipe takes this much in one piece, so the lines of workers never mix


def log(event: str, **fields: Any) -> None:
    line = orjson.dumps({"time": datetime.now(UTC), "event": event, **fields}) + b"\n"
    _lines.append(line)


def log_bug(error: BaseException, request_id: str) -> None:
    """Where it happened, without the error's message, which might quote a prompt."""
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    log("internal_error", request_id=request_id, error=type(error).__name__, at=frames)


def unexpected(error: BaseException, request_id: str) -> HttpError:
    """What to tell a client of a shutdown, or of a bug of ours."""
    if isinstance(error, asyncio.CancelledError):  # the time to drain ran out
        return HttpError(503, "shutting_down", "the gateway is shutting down")
    log_bug(error, request_id)
    return HttpError(500, "internal_error", f"the gateway failed; its log has the place, under {request_id}")


def log_encoder_error(error: Exception) -> None:
    """A library's message might quote a prompt."""
    log("encoder_error", error=str(error) if isinstance(error, EncoderError) else type(error).__name__)


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log("warning", source=record.name, message=record.getMessage())


@contextmanager
def writing_logs() -> Iterator[None]:
    stop = threading.Event()

    def write() -> None:
        while not stop.wait(0.5) or _lines:
            with suppress(OSError):
                while _lines:
                    data = _lines.popleft()
                    while _lines and len(data) + len(_lines[0]) <= _WHOLE_WRITE:
                        data += _lines.popleft()
                    while data:
                        data = data[os.write(2, data) :]

    writer = threading.Thread(target=write, name="logs", daemon=True)
    handler = _LibraryHandler(logging.WARNING)
    logging.root.addHandler(handler)
    writer.start()
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        stop.set()
        writer.join(timeout=2)
