"""Client keys: the plain ones in PROBEROUTE_API_KEYS, and the named ones in router.yaml."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import PositiveInt, model_validator

from proberoute.probes.errors import ConfigError
from proberoute.router.settings import KeyVariable, Settings, read_key
from proberoute.router.store_config import Cap

KEYS_VARIABLE = "PROBEROUTE_API_KEYS"
_LARGEST_FILE_BYTES = 2**16


class KeyConfig(Settings):
    key_env: KeyVariable | None = None
    key_file: Path | None = None  # a reload reads it again, as it cannot a variable
    route: str | None = None  # None: any
    caps: Cap = Cap()  # what it leaves out is as in caps.each_key
    requests_per_minute: PositiveInt | None = None  # None: as in limits

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.key_env is None) == (self.key_file is None):
            raise ValueError("give either key_env or key_file")
        return self


@dataclass(frozen=True)
class ClientKey:
    client: str  # the digest that its spend, state and records are kept under
    digests: tuple[str, ...]  # of what a request may send: two while it is rotated, none once it is revoked
    name: str = ""  # a plain key has none, and no settings
    settings: KeyConfig = field(default_factory=KeyConfig.model_construct)


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def client_named(name: str) -> str:
    """It comes from the name, so a rotated key keeps its spend. No plain key can hold a NUL."""
    return digest_of(f"\0{name}")


def client_keys() -> list[str]:
    return _split(os.environ.get(KEYS_VARIABLE, ""), ",")


def with_plain_keys(named: Iterable[ClientKey], plain: Iterable[str]) -> list[ClientKey]:
    """A key that is both named and plain is the named one."""
    keys = list(named)
    taken = {digest for key in keys for digest in key.digests}
    digests = dict.fromkeys(map(digest_of, plain))
    return keys + [ClientKey(digest, (digest,)) for digest in digests if digest not in taken]


def read_named_keys(configs: Mapping[str, KeyConfig], is_reload: bool = False) -> list[ClientKey]:
    """On a reload, a file that is gone revokes its key. To refuse the reload would keep the key working."""
    keys, owners = [], dict[str, str]()
    for name, settings in configs.items():
        digests = tuple(map(digest_of, _secrets(name, settings, is_reload)))
        for digest in digests:
            if owners.setdefault(digest, name) != name:
                raise ConfigError(f"keys: {owners[digest]} and {name} are the same key; give each its own")
        keys.append(ClientKey(client_named(name), digests, name, settings))
    return keys


def _secrets(name: str, settings: KeyConfig, may_be_gone: bool) -> list[str]:
    if settings.key_file is None:
        return _split(read_key(settings.key_env, f"keys.{name}") or "", ",")
    try:
        with settings.key_file.open("rb") as file:
            content = file.read(_LARGEST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        if may_be_gone and isinstance(error, FileNotFoundError):
            return []
        # Not its path, in case the key itself was pasted there.
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"keys.{name}: cannot read its key_file: {cause}") from None
    secrets = _split(content.decode("utf-8-sig", "replace"), "\n")
    if len(content) > _LARGEST_FILE_BYTES or not all(re.fullmatch("[!-~]+", each) for each in secrets):
        raise ConfigError(f"keys.{name}: {settings.key_file} must hold only keys, one on each line")
    return secrets


def _split(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]
