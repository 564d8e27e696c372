"""How the store connects to SQLite, and notices that its file was deleted or replaced.

SQLite would go on writing to the file that it has open, which no restart could find.
"""

import os
import threading
from pathlib import Path
from typing import Any

from sqlalchemy import URL, create_engine, event

_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",  # a score that was acknowledged must outlive a power cut
    "secure_delete = ON",
    f"journal_size_limit = {2**26}",
    "schema_version",  # a first read, which opens the log
)
_SUFFIXES = ("", "-wal", "-shm")


class SqliteFile:
    def __init__(self, file: Path, timeout_s: float) -> None:
        url = URL.create("sqlite", database=str(file))
        self.engine = create_engine(url, connect_args={"timeout": timeout_s})
        event.listen(self.engine, "do_connect", self._make_private_file)
        event.listen(self.engine, "connect", self._set_up)
        self._file, self._replacements = file, 0
        self._opened: list[os.stat_result | None] = []  # the file, its log and the log's index
        self._lock = threading.Lock()

    def follow(self) -> int:
        """Turn to whatever file is now at the path. Returns how often that was another one."""
        with self._lock:
            if not self._opened:
                return self._replacements
            found = self._stat()
            is_same = list(map(_are_one_file, self._opened, found))
            if not is_same[0]:
                self.engine.dispose()
                for path, was_the_old_ones in zip(self._paths()[1:], is_same[1:], strict=True):
                    if was_the_old_ones:  # SQLite would take it for the new file's, and corrupt that
                        path.unlink(missing_ok=True)
                self._opened, self._replacements = [], self._replacements + 1
            elif not all(is_same) or not (found[0] and found[0].st_size):
                raise OSError("its file was emptied or its log was deleted; restart the gateway")
            return self._replacements

    def forget(self) -> None:
        """Call this on closing the engine: the last connection takes the log with it."""
        self._opened = []

    def _make_private_file(self, *_: object) -> None:
        if not self._file.exists():
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(self._file, os.O_CREAT, 0o600))  # SQLite gives its other files the same mode

    def _set_up(self, connection: Any, _: object) -> None:
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}").fetchall()
        self._opened = self._opened or self._stat()

    def _paths(self) -> list[Path]:
        real = os.path.realpath(self._file)
        return [Path(real + suffix) for suffix in _SUFFIXES]

    def _stat(self) -> list[os.stat_result | None]:
        return [path.stat() if path.exists() else None for path in self._paths()]


def _are_one_file(one: os.stat_result | None, other: os.stat_result | None) -> bool:
    return os.path.samestat(one, other) if one and other else one is other
