"""The `store`, `capture` and `caps` sections of router.yaml, and where a default store is."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from platformdirs import user_data_path
from pydantic import BaseModel, Field, NonNegativeFloat, SecretStr, field_validator, model_validator

from proberoute.probes.errors import ConfigError
from proberoute.router.settings import Settings

DATA_VARIABLE = "PROBEROUTE_DATA"
STORE_VARIABLE = "PROBEROUTE_STORE"
SQLITE = "sqlite:///"
_STORE_URL = re.compile(r"sqlite:///(?!:memory:).+|postgres(ql)?(\+psycopg2?)?://.*")
_URL_HINT = "give sqlite:///FILE or postgresql://USER@HOST/DATABASE"
_LINK_LEVELS = 4  # how many folders above a config may hold a link to it, as in app/current -> releases/7


class _StoreNote(BaseModel):
    paths: set[str]
    backends: set[str]
    capped_settings: str | None


@dataclass(frozen=True)
class _ConfigIdentity:
    """Finds the store of a config that names none.

    A store's file is named for the path of its first config. A note beside it says which configs have used
    it, so that the spend and the records follow a gateway to another path.
    """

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
        return own.with_stem(f"{own.stem}-{_digest(*sorted(self.backends))}") if own in notes else own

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


class StoreConfig(Settings):
    url: SecretStr | None = None  # None: STORE_VARIABLE, or else a file of this config's own
    keep_days: float = Field(default=90, gt=0, le=36_500)
    _folder: Path = Path()
    _default_name: str = "embedded"
    _identity: _ConfigIdentity | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_url(cls, section: object) -> object:
        if not isinstance(section, dict | str | None):
            raise ValueError(_URL_HINT)
        return {"url": section} if isinstance(section, str) else section

    @model_validator(mode="after")
    def _is_a_known_url(self) -> Self:
        if self.url is not None and not _STORE_URL.fullmatch(self.url.get_secret_value()):
            raise ValueError(_URL_HINT)
        return self

    def of_file(self, config: Path, backends: Iterable[tuple[str, str]], capped_settings: object) -> Self:
        """`backends` are URLs and models. `capped_settings` are all that the file holds, if it sets caps."""
        placed, keys = self.model_copy(), os.environ.get("PROBEROUTE_API_KEYS", "")
        placed._folder = config.absolute().parent
        placed._identity = _ConfigIdentity(
            os.path.normpath(config.absolute()),
            frozenset(_digest(*backend) for backend in backends),
            _digest(repr(capped_settings), keys) if capped_settings else None,
        )
        return placed

    def of_models(self, cheap: str, strong: str, base_url: str | None) -> Self:
        named = self.model_copy()
        named._default_name = f"pair-{_digest(cheap, strong, str(base_url))}"
        return named

    def note_use_of(self, file: Path) -> None:
        """A gateway calls this, so that its default store is found again when its config has moved."""
        if self._identity and not self._given_url():
            self._identity.leave_note(file)

    def resolved_url(self) -> str:
        """It may hold a password."""
        if not (url := self._given_url()):
            # Not beside the config, whose folder may be read-only or under version control.
            folder = Path(os.environ.get(DATA_VARIABLE) or user_data_path("proberoute")).absolute()
            file = (
                self._identity.find_store(folder) if self._identity else folder / f"{self._default_name}.db"
            )
            return f"{SQLITE}{file}"
        if not _STORE_URL.fullmatch(url):
            raise ConfigError(f"{STORE_VARIABLE}: {_URL_HINT}")
        if url.startswith(SQLITE):
            return f"{SQLITE}{self._folder / Path(url.removeprefix(SQLITE)).expanduser()}"
        return url

    def _given_url(self) -> str:
        return self.url.get_secret_value() if self.url else os.environ.get(STORE_VARIABLE, "").strip()


class CaptureConfig(Settings):
    sample_rate: float = Field(default=0, ge=0, le=1)
    keep_days: float = Field(default=30, gt=0, le=36_500)


class Cap(Settings):
    day_usd: NonNegativeFloat | None = None
    month_usd: NonNegativeFloat | None = None


class CapsConfig(Settings):
    total: Cap = Cap()
    each_key: Cap = Cap()
    keys: dict[str, Cap] = {}  # by fingerprint; what one leaves out is as in each_key

    @field_validator("keys", mode="before")
    @classmethod
    def _are_fingerprints(cls, keys: object) -> object:
        # Before pydantic's own checks, whose messages would quote a key pasted here.
        if isinstance(keys, dict) and not all(
            isinstance(name, str) and re.fullmatch("[0-9a-f]{8}", name) for name in keys
        ):
            raise ValueError("name each key by its fingerprint, in quotes; `proberoute check` lists them")
        return keys


def _digest(*parts: str) -> str:
    return hashlib.sha256(os.fsencode(" ".join(parts))).hexdigest()[:12]


def _file_name(config_path: str) -> str:
    return f"{Path(config_path).stem}-{_digest(config_path)}.db"


def _notes_in(folder: Path) -> Iterator[tuple[Path, _StoreNote]]:
    """Each store with its note, the latest first."""
    dated = []
    for file in folder.glob("*.json"):
        with suppress(OSError, ValueError):
            dated.append(
                (file.stat().st_mtime, file, _StoreNote.model_validate(json.loads(file.read_text())))
            )
    return ((file.with_suffix(".db"), note) for _, file, note in sorted(dated, reverse=True))
