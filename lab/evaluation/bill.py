"""What each answer in a table cost."""

from collections.abc import Iterator, Mapping

import numpy as np

from proberoute.lab.prices import given_price, prices_of
from proberoute.lab.tables import Results
from proberoute.probes.errors import ConfigError
from proberoute.probes.prediction import Bools, Floats
from proberoute.router.policies import Forecast
from proberoute.router.prices import Price
from proberoute.router.router import Router

_NOTABLE_CHANGE = 0.05
_CACHEABLE_TOKENS = 1024  # providers cache no shorter prompt


class Bill:
    def __init__(self, results: Results, expected_output_tokens: Floats, given: Mapping[str, Price]) -> None:
        self._results = results
        self.has_lengths: Bools = np.isfinite(results.output_tokens).sum(axis=0) > 0
        self._has_costs = np.isfinite(results.cost_usd).sum(axis=0) > 0
        self._is_given = np.array([bool(given_price(results, name, given)) for name in results.models])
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
        results, recorded = self._results, self._results.cost_usd
        priced = router.billed_usd(
            forecast, results.prompts.input_tokens, results.input_tokens, results.output_tokens
        )
        priced -= self._cache_discount_usd(router)
        return np.where(self._as_recorded & np.isfinite(recorded), recorded, priced)

    def _cache_discount_usd(self, router: Router) -> Floats:
        counted, prompts = self._results.input_tokens, self._results.prompts
        inputs = np.where(np.isnan(counted), prompts.input_tokens[:, None] * router.calls, counted)
        cached = np.minimum(prompts.cached_tokens[:, None] * router.calls, inputs)
        discounts = []
        for price, calls, sent, warm in zip(router.prices, router.calls, inputs.T, cached.T, strict=True):
            full, reduced = (price.text_usd(sent, 0 * sent, each, calls=calls) for each in (0, warm))
            discounts.append(full - reduced)
        return np.column_stack(discounts)

    def notes(self, cost_usd: Floats) -> Iterator[str]:
        recorded, prompts = self._results.cost_usd, self._results.prompts
        if prompts.cached_tokens.any():
            yield "Each prompt's cached_tokens are priced as read from the cache, at every model."
        elif np.median(prompts.input_tokens) >= _CACHEABLE_TOKENS:
            yield "The table has no cached_tokens. If your traffic hits a prompt cache, its bill is lower."
        change = np.abs(np.nansum(cost_usd - recorded, axis=0))
        for which, note in (
            (
                change > _NOTABLE_CHANGE * np.nansum(recorded, axis=0),
                "The recorded cost_usd of {} does not match the given prices. The bill uses the prices.",
            ),
            (
                self._as_recorded & self._is_given,
                "The bill uses the recorded cost_usd of {}: with no output_tokens it cannot follow --prices.",
            ),
            (
                ~self.has_lengths & ~self._has_costs,
                "The table has no output_tokens for {}, so costs and savings rest on the probe's guess.",
            ),
        ):
            if which.any():
                yield note.format(
                    "any model" if which.all() else ", ".join(np.array(self._results.models)[which])
                )
