"""The `store`, `capture` and `caps` sections of router.yaml."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from platformdirs import user_data_path
from pydantic import Field, NonNegativeFloat, SecretStr, field_validator, model_validator

from proberoute.probes.errors import ConfigError
from proberoute.router.default_store import ConfigIdentity, digest
from proberoute.router.settings import Settings

DATA_VARIABLE = "PROBEROUTE_DATA"
STORE_VARIABLE = "PROBEROUTE_STORE"
SQLITE = "sqlite:///"
_STORE_URL = re.compile(r"sqlite:///(?!:memory:).+|postgres(ql)?(\+psycopg2?)?://.*")
_URL_HINT = "give sqlite:///FILE or postgresql://USER@HOST/DATABASE"


class StoreConfig(Settings):
    url: SecretStr | None = None  # None: STORE_VARIABLE, or else a file of this config's own
    keep_days: float = Field(default=90, gt=0, le=36_500)
    _folder: Path = Path()
    _default_name: str = "embedded"
    _identity: ConfigIdentity | None = None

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
        placed._identity = ConfigIdentity(
            os.path.normpath(config.absolute()),
            frozenset(digest(*backend) for backend in backends),
            digest(repr(capped_settings), keys) if capped_settings else None,
        )
        return placed

    def of_models(self, cheap: str, strong: str, base_url: str | None) -> Self:
        named = self.model_copy()
        named._default_name = f"pair-{digest(cheap, strong, str(base_url))}"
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
