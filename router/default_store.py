"""Find the store of a config that names none.

A store's file is named for the path of its first config. A note beside it says which configs have used it,
so that the spend and the records follow a gateway to another path.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

_LINK_LEVELS = 4  # how many folders above a config may hold a link to it, as in app/current -> releases/7


class _StoreNote(BaseModel):
    paths: set[str]
    backends: set[str]
    capped_settings: str | None


@dataclass(frozen=True)
class ConfigIdentity:
    path: str  # absolute, with its links as they were given
    backends: frozenset[str]  # a digest of each one's URL and model
    capped_settings: str | None  # a digest of the settings and the client keys, if there are caps

    def find_store(self, folder: Path) -> Path:
        notes, own = dict(_notes_in(folder)), folder / _file_name(self.path)
        for file, note in notes.items():
            if self.path in note.paths:
                return file
        if own.exists() and own not in notes:
            return own
        links = self._linked_paths()
        for file, note in notes.items():
            if self._continues(note, links):
                return file
        for file in (folder / _file_name(link) for link in sorted(links)):
            if file.exists() and file not in notes:
                return file
        # If its own is taken, that gateway has moved on, and another has come to its path.
        return own.with_stem(f"{own.stem}-{digest(*sorted(self.backends))}") if own in notes else own

    def leave_note(self, file: Path) -> None:
        before = dict(_notes_in(file.parent)).get(file)
        paths = {self.path, *self._linked_paths(), *filter(os.path.exists, before.paths if before else ())}
        note = {"paths": sorted(paths), "backends": sorted(self.backends)}
        draft = file.with_suffix(f".{os.urandom(4).hex()}")  # workers may write at once
        draft.touch(0o600)
        draft.write_text(json.dumps(note | {"capped_settings": self.capped_settings}))
        draft.replace(file.with_suffix(".json"))

    def _continues(self, note: _StoreNote, links: set[str]) -> bool:
        """Whether this is that gateway: behind the same link, moved, or copied with its caps."""
        if not self.backends & note.backends:
            return False
        if links & note.paths:
            return True
        if not any(map(os.path.exists, note.paths)):
            return self.backends == note.backends or bool(self.capped_settings and note.capped_settings)
        return self.capped_settings is not None and self.capped_settings == note.capped_settings

    def _linked_paths(self) -> set[str]:
        """Other paths that lead to the config now. A process that starts inside a link is told none."""
        real = Path(os.path.realpath(self.path))
        paths = {str(real)}
        for folder in real.parents[:_LINK_LEVELS]:
            with suppress(OSError), os.scandir(folder) as entries:
                for link in (entry.path for entry in entries if entry.is_symlink()):
                    if real.is_relative_to(target := os.path.realpath(link)):
                        paths.add(str(Path(link, real.relative_to(target))))
        return paths


def digest(*parts: str) -> str:
    return hashlib.sha256(os.fsencode(" ".join(parts))).hexdigest()[:12]


def _file_name(config_path: str) -> str:
    return f"{Path(config_path).stem}-{digest(config_path)}.db"


def _notes_in(folder: Path) -> Iterator[tuple[Path, _StoreNote]]:
    """Each store with its note, the latest first."""
    dated = []
    for file in folder.glob("*.json"):
        with suppress(OSError, ValueError, ValidationError):
            dated.append(
                (file.stat().st_mtime, file, _StoreNote.model_validate(json.loads(file.read_text())))
            )
    return ((file.with_suffix(".db"), note) for _, file, note in sorted(dated, reverse=True))
