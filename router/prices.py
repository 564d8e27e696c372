"""What a model charges, from the user or from the genai-prices catalogue."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
)

from proberoute.probes.errors import ConfigError, describe_invalid
from proberoute.probes.names import Name

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

    from proberoute.probes.prediction import Floats

Count = TypeVar("Count", float, "Floats")

_CATALOGUE_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
}
_TEXT_RATES = {*_CATALOGUE_RATES.values(), "web_searches_kcount", "requests_kcount"}  # `Price` has these
_TIER_PARAMS = ("service_tier", "speed")  # OpenAI's name, and Anthropic's
_STANDARD_TIERS = ("default", "standard")


class Listing(NamedTuple):
    """Where a price stands in the catalogue, which has the rates that `Price` has no field for."""

    model: str
    base_url: str | None
    tier: str = ""  # that the backend's params ask for
    copied: tuple[float, float] | None = None  # the input and output rates, unless the user gave them


class Price(BaseModel):
    """USD a million tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None  # absent: the ordinary input rate, never free
    cache_write: NonNegativeFloat | None = None  # absent: the ordinary input rate
    cache_write_1h: NonNegativeFloat | None = None  # absent: the cache_write rate
    above: "dict[PositiveInt, Price] | None" = None  # the rates for prompts of more than so many tokens
    web_search: NonNegativeFloat | None = None  # USD a thousand searches
    request: NonNegativeFloat | None = None  # USD a thousand requests
    service_tiers: dict[str, PositiveFloat] | None = None  # each one's multiple of these rates
    _listing: Listing | None = PrivateAttr(None)

    def for_prompt(self, input_tokens: int) -> "Price":
        tiers = self.above or {}
        passed = [start for start in tiers if input_tokens > start]
        return tiers[max(passed)] if passed else self

    def text_usd(
        self,
        input_tokens: Count,
        output_tokens: Count,
        cached_tokens: Count | float = 0,
        written_tokens: float = 0,
        written_1h_tokens: float = 0,
        calls: int = 1,
    ) -> Count:
        """What text costs: for one bill, or for arrays of forecasts. The counts are sums over `calls`.

        The input holds the cached and the written tokens, and the written hold those kept for an hour.
        """
        fresh: Any = input_tokens - cached_tokens - written_tokens
        usd: Any = 0
        for start, rates in ((-1, self), *(sorted(above.items()) if (above := self.above) else ())):
            read, write, write_1h = rates.cache_rates()
            at_these_rates = (
                fresh * (fresh > 0) * rates.input
                + cached_tokens * read
                + (written_tokens - written_1h_tokens) * write
                + written_1h_tokens * write_1h
                + output_tokens * rates.output
            )
            applies = input_tokens > start * calls
            usd = applies * at_these_rates + (1 - applies) * usd
        total: Count = usd / 1e6 + calls * (self.request or 0) / 1e3
        return total

    def cache_rates(self) -> tuple[float, float, float]:
        """To read, to write, and to write for an hour."""
        write = self.input if self.cache_write is None else self.cache_write
        read = self.input if self.cached_input is None else self.cached_input
        return read, write, write if self.cache_write_1h is None else self.cache_write_1h

    def in_force(self, tier: str) -> "Tariff":
        """What a reply that names this service tier is billed at now. Listed rates go by date and hour."""
        listing = (self.__pydantic_private__ or {}).get("_listing")  # far quicker than the attribute
        tiers = self.service_tiers or {}
        if listing is None:
            return Tariff(self, tiers.get(tier, 1))
        asked = tier if tier in tiers or tier in _STANDARD_TIERS else listing.tier
        listed = _tariff(listing.model, listing.base_url, asked, int(time.time() // 60))
        if listing.copied == (self.input, self.output):
            return listed
        return Tariff(self, tiers.get(tier, 1), listed.listed, listed.other_units)

    def of_model(self, model: str) -> "Price":
        """The price of another model at the same host, for a step that it took. Unknown, it is this one."""
        own = self._listing or Listing("", None)
        if _catalogue_entry(model, own.base_url) is _catalogue_entry(own.model, own.base_url):
            return self
        return list_price(model, own.base_url) or self


class Tariff(NamedTuple):
    price: Price  # of text
    multiple: float  # of that price, for the service tier
    listed: "ModelPrice | None" = None
    other_units: frozenset[str] = frozenset()  # what else has a rate there, such as input_audio_tokens

    def surcharge_usd(self, text: Mapping[str, float], others: Mapping[str, float], prompt: int) -> float:
        """How much more the `others` cost than if they were text. Both are in the catalogue's units."""
        from genai_prices import Usage
        from genai_prices.types import ModelPrice

        rates = self.price.for_prompt(prompt)
        own = dict(
            zip(_CATALOGUE_RATES.values(), (rates.input, rates.output, *rates.cache_rates()), strict=True)
        )
        flat = {
            key: own[key] * self.multiple if key in own else _rate_from(rate, prompt - 1)
            for key, rate in vars(self.listed).items()
            if rate is not None
        }
        price = ModelPrice(**{key: Decimal(rate) for key, rate in flat.items()})
        with suppress(ValueError):  # counts that contradict each other
            whole, plain = (price.calc_price(Usage(**counts)) for counts in ({**text, **others}, text))
            return float(whole["total_price"] - plain["total_price"])
        return 0


def look_up_price(model: str, base_url: str | None = None) -> Price:
    """The list price of a model. An unknown price is an error, never zero."""
    if price := list_price(model, base_url):
        return price
    raise ConfigError(
        f"no price is known for {model!r}; give its input and output price in USD a million tokens, "
        "such as {input: 0.2, output: 0.6}"
    )


def backend_price(model: str, base_url: str, given: Price | None, params: Mapping[str, object]) -> Price:
    """The price at the service tier that `params` ask for. A given price gains the listed extras."""
    listed = list_price(model, base_url)
    if listed is None:
        return given or look_up_price(model, base_url)
    tiers = listed.service_tiers or {}
    tier = next((each for name in _TIER_PARAMS if (each := str(params.get(name))) in tiers), "")
    if (asked := tiers.get(tier, 1)) != 1:
        tiers = {name: each / asked for name, each in (dict.fromkeys(_STANDARD_TIERS, 1) | tiers).items()}
    extras = {"web_search": listed.web_search, "request": listed.request, "service_tiers": tiers or None}
    price = given or _times(listed, asked)
    price = price.model_copy(update={name: extras[name] for name in extras.keys() - price.model_fields_set})
    price._listing = Listing(model, base_url, tier, None if given else (price.input, price.output))
    return price


@lru_cache(maxsize=256)
def list_price(model: str, base_url: str | None) -> Price | None:
    entry = _catalogue_entry(model, base_url)
    if entry is None:
        return None
    # Routing reads a price once and keeps it, so one that is lower at night is read at its dearest hour.
    hours = [datetime.now(UTC).replace(hour=hour) for hour in range(24)]
    when = max(hours, key=lambda hour: _input_rate(entry.get_prices(hour)))
    listed = entry.get_prices(when)
    if listed.input_mtok is None and not (listed.audio_hours or listed.input_mchars):
        return None
    tiers = _service_tiers(entry, when) or _service_tiers(_catalogue_entry(model, None), when)
    price = _text_price(listed).model_copy(update={"service_tiers": tiers})
    price._listing = Listing(model, base_url, copied=(price.input, price.output))
    return price


def look_up_context_window(model: str, base_url: str) -> int | None:
    entry = _catalogue_entry(model, base_url)
    return entry.context_window if entry else None


def read_prices(path: Path) -> dict[str, Price]:
    try:
        return TypeAdapter(dict[Name, Price]).validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise ConfigError(f"{path}: {describe_invalid(error)}") from error
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read the prices in {path}: {error}") from error


@lru_cache(maxsize=1024)
def _tariff(model: str, base_url: str | None, tier: str, minute: int) -> Tariff:
    from genai_prices.data_units import unit_data

    entry, when = _catalogue_entry(model, base_url), datetime.fromtimestamp(60 * minute, UTC)
    assert entry is not None
    listed = entry.get_prices(when, dict.fromkeys(_TIER_PARAMS, tier) if tier else None)
    multiple = 1.0
    if tier and not _service_tiers(entry, when):  # a host that lists no tiers has the maker's
        multiple = (_service_tiers(_catalogue_entry(model, None), when) or {}).get(tier, 1)
    others = {key for key, rate in vars(listed).items() if rate is not None} - _TEXT_RATES
    units = frozenset(name for name, unit in unit_data.items() if unit["price_key"] in others)
    return Tariff(_text_price(listed), multiple, listed, units)


def _text_price(listed: "ModelPrice") -> Price:
    rates = {
        ours: rate for ours, key in _CATALOGUE_RATES.items() if (rate := getattr(listed, key)) is not None
    }

    def rates_from(start: int) -> dict[str, Any]:
        # Embedding models list no output rate.
        return {"input": 0, "output": 0} | {name: _rate_from(rate, start) for name, rate in rates.items()}

    starts = {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}
    return Price(
        **rates_from(0),
        above={start: Price(**rates_from(start)) for start in starts} or None,
        web_search=_rate_from(listed.web_searches_kcount or 0, 0) or None,
        request=_rate_from(listed.requests_kcount or 0, 0) or None,
    )


def _times(price: Price, multiple: float) -> Price:
    rates = price.model_dump(include=set(_CATALOGUE_RATES), exclude_none=True)
    above = {start: _times(each, multiple) for start, each in (price.above or {}).items()}
    return Price(**{name: rate * multiple for name, rate in rates.items()}, above=above or None)


def _service_tiers(entry: "ModelInfo | None", when: datetime) -> dict[str, float] | None:
    """Providers scale all of a model's rates alike, so one multiple also fits a price that a user gives."""
    if entry is None or not (standard := _input_rate(entry.get_prices(when))):
        return None
    multiples = {
        tier: round(_input_rate(entry.get_prices(when, {name: tier})) / standard, 6)
        for variant in entry.price_variants or ()
        for name, tier in variant.when.items()
        if name in _TIER_PARAMS
    }
    return {tier: multiple for tier, multiple in multiples.items() if multiple not in (0, 1)} or None


def _input_rate(listed: "ModelPrice") -> float:
    return _rate_from(listed.input_mtok or 0, 0)


def _rate_from(rate: Any, start: int) -> float:
    passed = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return float(passed[-1] if passed else getattr(rate, "base", rate))


@lru_cache(maxsize=1024)
def _catalogue_entry(model: str, base_url: str | None) -> "ModelInfo | None":
    """The host's own listing of a model, or its maker's when the host is unknown (a proxy, say)."""
    from genai_prices.data import providers

    # The library's own look-up remembers every name it is asked for, and clients choose these names.
    hosts = [provider for provider in providers if re.match(provider.api_pattern, base_url or "")]
    makers = [
        provider for provider in providers if provider.model_match and provider.model_match.is_match(model)
    ]
    for provider in hosts or makers or [provider for provider in providers if provider.id == "openai"]:
        if entry := provider.find_model(model, all_providers=providers):
            return entry
    return None
