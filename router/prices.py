"""What a model charges."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, TypeAdapter, ValidationError

from proberoute.probes.errors import ConfigError, describe_invalid


class Price(BaseModel):
    """USD a million tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None  # absent: the ordinary input rate, never free


def look_up_price(model: str, base_url: str | None = None) -> Price:
    """The list price of a model. An unknown price is an error, never zero."""
    raise ConfigError(f"no price is known for {model!r}; give its input and output price")


def read_prices(path: Path) -> dict[str, Price]:
    try:
        return TypeAdapter(dict[str, Price]).validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise ConfigError(f"{path}: {describe_invalid(error)}") from error
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read the prices in {path}: {error}") from error
