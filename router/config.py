"""router.yaml."""

from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from proberoute.probes.errors import ConfigError, describe_invalid
from proberoute.router.policies import PolicyConfig
from proberoute.router.prices import Price, look_up_price


class BackendConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    base_url: str
    model: str
    head: str | None = None
    api_key_env: str | None = None
    price: Price | None = None

    def resolved_price(self) -> Price:
        return self.price or look_up_price(self.model, self.base_url)


class RouterConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    probe: Path | None = None  # None: the starter probe
    backends: list[BackendConfig] = Field(min_length=1)
    reference: str | None = None  # None: the most accurate backend
    policy: PolicyConfig = PolicyConfig()


def load_config(path: Path) -> RouterConfig:
    try:
        config = RouterConfig.model_validate(yaml.safe_load(path.read_bytes()))
    except ValidationError as error:
        raise ConfigError(f"{path}: {describe_invalid(error)}") from error
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    return config.model_copy(update={"probe": config.probe and path.parent / config.probe})
