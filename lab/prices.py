"""What each model of a table charges, and what each of its answers cost."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.optimize import nnls

from proberoute.lab.tables import Results
from proberoute.probes.errors import ConfigError
from proberoute.probes.prediction import Bools, Floats
from proberoute.router.policies import Forecast
from proberoute.router.prices import Price, list_price
from proberoute.router.router import Router

_NOTABLE_CHANGE = 0.05
_CACHEABLE_TOKENS = 1024  # providers cache no shorter prompt


def prices_of(
    results: Results, given: Mapping[str, Price], expected_output_tokens: Floats | float = np.nan
) -> dict[str, Price | None]:
    """A given price, or else the rates that best explain the table's cost_usd, or else the list price."""
    outputs = np.where(np.isnan(results.output_tokens), expected_output_tokens, results.output_tokens)
    return {
        name: _given_price(results, name, given)
        or _rates_paid(results, at, outputs[:, at])
        or list_price(_charged_as(results, name), None)
        for at, name in enumerate(results.models)
    }


def _given_price(results: Results, name: str, given: Mapping[str, Price]) -> Price | None:
    return given.get(_charged_as(results, name)) or given.get(name)


def _charged_as(results: Results, name: str) -> str:
    return sampling.of if (sampling := results.sampled.get(name)) else name


def _input_tokens(results: Results, at: int, calls: int) -> tuple[Floats, Floats]:
    """One model's input to each prompt, over all its calls: the whole, and the part that was cached."""
    counted, prompts = results.input_tokens[:, at], results.prompts
    whole = np.where(np.isnan(counted), calls * prompts.input_tokens, counted)
    return whole, np.minimum(calls * prompts.cached_tokens, whole)


def _rates_paid(results: Results, at: int, output_tokens: Floats) -> Price | None:
    if not (rows := np.isfinite(results.cost_usd[:, at] + output_tokens)).any():
        return None
    sampling = results.sampled.get(results.models[at])
    whole, cached = _input_tokens(results, at, sampling.count if sampling else 1)
    tokens = np.column_stack([whole - cached, output_tokens, cached])[rows]
    fresh, output, read = (round(rate, 6) for rate in nnls(tokens, results.cost_usd[rows, at] * 1e6)[0])
    return Price(input=max(fresh, read), output=output, cached_input=read if tokens[:, 2].any() else None)


class Bill:
    def __init__(self, results: Results, expected_output_tokens: Floats, given: Mapping[str, Price]) -> None:
        self._results = results
        self.has_lengths: Bools = np.isfinite(results.output_tokens).sum(axis=0) > 0
        self._has_costs: Bools = np.isfinite(results.cost_usd).sum(axis=0) > 0
        self._is_given = np.array([bool(_given_price(results, name, given)) for name in results.models])
        # Without lengths a recorded cost cannot be worked out again, and it beats a guess at them.
        self._as_recorded = self._has_costs & ~(self._is_given & self.has_lengths)
        prices = prices_of(results, given, expected_output_tokens)
        self.prices = {name: price for name, price in prices.items() if price}
        if unpriced := [name for name in prices if name not in self.prices]:
            raise ConfigError(
                f"no price is known for {', '.join(unpriced)}; give --prices, a JSON file such as "
                '{"MODEL": {"input": 0.15, "output": 0.6}}, in USD a million tokens'
            )

    def cost_usd(self, router: Router, forecast: Forecast) -> Floats:
        results = self._results
        priced = router.billed_usd(
            forecast, results.prompts.input_tokens, results.input_tokens, results.output_tokens
        )
        for at, (price, calls) in enumerate(zip(router.prices, router.calls, strict=True)):
            whole, cached = _input_tokens(results, at, calls)
            cold, warm = (price.text_usd(whole, 0 * whole, each, calls=calls) for each in (0, cached))
            priced[:, at] -= cold - warm
        return np.where(self._as_recorded & np.isfinite(results.cost_usd), results.cost_usd, priced)

    def notes(self, cost_usd: Floats) -> Iterator[str]:
        recorded, prompts = self._results.cost_usd, self._results.prompts
        if prompts.cached_tokens.any():
            yield "Each prompt's cached_tokens are priced as read from the cache, at every model."
        elif np.median(prompts.input_tokens) >= _CACHEABLE_TOKENS:
            yield "The table has no cached_tokens. If your traffic hits a prompt cache, its bill is lower."
        change = np.abs(np.nansum(cost_usd - recorded, axis=0))
        if names := self._names(change > _NOTABLE_CHANGE * np.nansum(recorded, axis=0)):
            yield f"The recorded cost_usd of {names} does not match the given prices, which the bill uses."
        if names := self._names(self._as_recorded & self._is_given):
            yield f"With no output_tokens for {names}, the bill cannot follow --prices, and uses cost_usd."
        if names := self._names(~self.has_lengths & ~self._has_costs):
            yield f"With no output_tokens for {names}, costs and savings rest on the probe's guess."

    def _names(self, which: Bools) -> str:
        return "any model" if which.all() else ", ".join(np.array(self._results.models)[which])
