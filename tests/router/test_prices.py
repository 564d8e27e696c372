import time
from datetime import UTC, datetime

import numpy as np
import pytest
from genai_prices import Usage as CatalogueUsage
from genai_prices import calc_price

from proberoute.backends.usage import Usage
from proberoute.probes.errors import ConfigError
from proberoute.router.prices import Price, backend_price, look_up_price, read_prices

LOCAL = "http://127.0.0.1:4000/v1"


@pytest.mark.parametrize("input_tokens", [5000, 300_000])
@pytest.mark.parametrize(
    ("model", "url"),
    [
        ("gpt-5", "https://api.openai.com/v1"),
        ("gpt-5.4", "https://api.openai.com/v1"),
        ("claude-sonnet-4-5", "https://api.anthropic.com/v1"),
        ("openai/gpt-4o-mini", "https://openrouter.ai/api/v1"),
    ],
)
def test_a_looked_up_price_charges_what_the_catalogue_does(model, url, input_tokens):
    theirs = CatalogueUsage(
        input_tokens=input_tokens, output_tokens=70, cache_read_tokens=900, cache_write_tokens=80
    )
    ours = Usage(input_tokens, 70, cached_tokens=900, cache_write_tokens=80)
    expected = calc_price(theirs, model, provider_api_url=url).total_price
    assert ours.cost_usd(look_up_price(model, url)) == pytest.approx(float(expected))


@pytest.mark.parametrize(
    ("model", "context"),
    [
        ("gpt-5-mini", {"service_tier": "priority"}),
        ("gpt-5.5", {"service_tier": "flex"}),
        ("claude-opus-5", {"speed": "fast"}),
    ],
)
def test_a_service_tier_charges_what_the_catalogue_does_whoever_asks_for_it(model, context):
    def catalogues_usd(**options):
        theirs = CatalogueUsage(input_tokens=5000, output_tokens=70, cache_read_tokens=900)
        return pytest.approx(float(calc_price(theirs, model, **options).total_price))

    def usd(price, tier):
        return Usage(5000, 70, cached_tokens=900, service_tier=tier).cost_usd(price)

    [tier] = context.values()
    usual, tiered = (backend_price(model, LOCAL, None, params) for params in ({}, context))
    assert usd(usual, tier) == catalogues_usd(price_context=context) != usd(usual, "")
    assert usd(tiered, tier) == usd(tiered, "") == catalogues_usd(price_context=context)
    assert usd(tiered, "default") == catalogues_usd()  # the provider fell back to its standard tier


def test_a_given_price_is_that_of_the_tier_which_the_config_asks_for():
    price = backend_price("gpt-5", LOCAL, Price(input=1, output=1), {"service_tier": "flex"})
    assert [Usage(10**6, service_tier=tier).cost_usd(price) for tier in ("flex", "default")] == [1, 2]
    own = Price(input=1, output=1, service_tiers={"priority": 3})
    assert backend_price("gpt-5", LOCAL, own, {}).service_tiers == {"priority": 3}


def test_a_price_that_is_lower_at_night_is_read_at_its_dearest():
    def usd_at(hour):
        when = datetime.now(UTC).replace(hour=hour)
        priced = calc_price(CatalogueUsage(input_tokens=10**6), "deepseek-chat", genai_request_timestamp=when)
        return float(priced.total_price)

    assert look_up_price("deepseek-chat").input == pytest.approx(max(map(usd_at, range(24))))


def test_behind_an_unknown_host_a_model_has_its_makers_price():
    behind, direct = (look_up_price("gpt-5", url) for url in (LOCAL, "https://api.openai.com/v1"))
    assert behind.model_dump() == direct.model_dump()


def test_an_unknown_price_is_an_error():
    with pytest.raises(ConfigError, match="no price is known for 'home-made'"):
        look_up_price("home-made")


def test_a_prices_file_is_read_or_refused_by_name(tmp_path):
    path = tmp_path / "prices.json"
    path.write_text('{"a": {"input": 1, "output": 2}}', encoding="utf-8-sig")
    assert read_prices(path) == {"a": Price(input=1, output=2)}
    path.write_text('{"a": {"input": -1, "output": 2}}')
    with pytest.raises(ConfigError, match=r"prices.json: a.input"):
        read_prices(path)


def test_a_bill_is_at_the_rate_of_its_hour(monkeypatch):
    url, counts, bills = "https://api.deepseek.com/v1", CatalogueUsage(input_tokens=10**6), set()
    price = backend_price("deepseek-v4-pro", url, None, {})
    for hour in range(0, 24, 2):
        when = datetime(2027, 1, 5, hour, 45, tzinfo=UTC)
        monkeypatch.setattr(time, "time", when.timestamp)
        theirs = calc_price(counts, "deepseek-v4-pro", provider_api_url=url, genai_request_timestamp=when)
        assert Usage(10**6).cost_usd(price) == pytest.approx(float(theirs.total_price))
        bills.add(theirs.total_price)
    assert len(bills) > 1


def test_forecasts_are_priced_as_bills_are():
    price = Price(input=1, output=3, cached_input=0.1, request=2, above={50: Price(input=2, output=7)})
    inputs, outputs = np.array([10.0, 100, 101, 900]), np.array([1.0, 2, 3, 4])
    bills = [Usage(*pair, 5, calls=2).cost_usd(price) for pair in zip(inputs, outputs, strict=True)]
    assert price.text_usd(inputs, outputs, 5, calls=2) == pytest.approx(bills)
    assert bills[1:3] == pytest.approx([0.004 + 101.5e-6, 0.004 + 223e-6])
