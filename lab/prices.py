"""What each model of a table charges."""

from collections.abc import Mapping

import numpy as np
from scipy.optimize import nnls

from proberoute.lab.tables import Results
from proberoute.probes.prediction import Floats
from proberoute.router.prices import Price, list_price


def prices_of(
    results: Results, given: Mapping[str, Price], expected_output_tokens: Floats | float = np.nan
) -> dict[str, Price | None]:
    """A given price, or else the rates that best explain the table's cost_usd, or else the list price."""
    outputs = np.where(np.isnan(results.output_tokens), expected_output_tokens, results.output_tokens)
    return {
        name: given_price(results, name, given)
        or _rates_paid(results, at, outputs[:, at])
        or list_price(_charged_as(results, name), None)
        for at, name in enumerate(results.models)
    }


def given_price(results: Results, name: str, given: Mapping[str, Price]) -> Price | None:
    return given.get(_charged_as(results, name)) or given.get(name)


def _charged_as(results: Results, name: str) -> str:
    return sampling.of if (sampling := results.sampled.get(name)) else name


def _rates_paid(results: Results, at: int, output_tokens: Floats) -> Price | None:
    if not (rows := np.isfinite(results.cost_usd[:, at] + output_tokens)).any():
        return None
    calls = sampling.count if (sampling := results.sampled.get(results.models[at])) else 1
    counted = results.input_tokens[:, at]
    input_tokens = np.where(np.isnan(counted), calls * results.prompts.input_tokens, counted)
    cached = np.minimum(calls * results.prompts.cached_tokens, input_tokens)
    tokens = np.column_stack([input_tokens - cached, output_tokens, cached])[rows]
    fresh, output, read = (round(rate, 6) for rate in nnls(tokens, results.cost_usd[rows, at] * 1e6)[0])
    return Price(input=max(fresh, read), output=output, cached_input=read if tokens[:, 2].any() else None)
