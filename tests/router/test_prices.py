import pytest
from genai_prices import Usage as CatalogueUsage
from genai_prices import calc_price

from proberoute.backends.usage import Usage
from proberoute.probes.errors import ConfigError
from proberoute.router.prices import Price, look_up_price, read_prices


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


def test_behind_an_unknown_host_a_model_has_its_makers_price():
    assert look_up_price("gpt-5", "http://127.0.0.1:4000/v1") == look_up_price(
        "gpt-5", "https://api.openai.com/v1"
    )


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
