import pytest
from genai_prices import Usage as CatalogueUsage
from genai_prices import calc_price, extract_usage
from genai_prices.data import providers
from hypothesis import given
from hypothesis import strategies as st

from proberoute.backends.usage import Usage, anthropic_usage, openai_usage, summed
from proberoute.router.prices import Price, backend_price, list_price, look_up_price

COUNTS = {"prompt_tokens": 100, "completion_tokens": 50}


@pytest.mark.parametrize(
    ("extra", "output_tokens"),
    [
        ({"total_tokens": 150, "completion_tokens_details": {"reasoning_tokens": 30}}, 50),
        ({"total_tokens": 180, "completion_tokens_details": {"reasoning_tokens": 30}}, 80),
        ({"completion_tokens_details": {"reasoning_tokens": 70}}, 120),
        ({"total_tokens": 180}, 80),
    ],
    ids=["inside the output", "beside it", "too many to be inside", "only in the total"],
)
def test_reasoning_is_counted_exactly_once(extra, output_tokens):
    assert openai_usage(COUNTS | extra).output_tokens == output_tokens


def test_null_details_mean_no_known_discount():
    assert openai_usage(COUNTS | {"prompt_tokens_details": None, "completion_tokens_details": None}) == Usage(
        100, 50
    )


def test_an_absent_cache_rate_is_the_input_rate_not_free():
    usage = Usage(10**6, 0, cached_tokens=600_000, cache_write_tokens=300_000)
    assert usage.cost_usd(Price(input=2, output=8)) == 2


def test_anthropics_hour_long_cache_writes_have_their_own_rate():
    reported = {
        "cache_creation_input_tokens": 3 * 10**6,
        "cache_creation": {"ephemeral_1h_input_tokens": 10**6},
    }
    assert (
        anthropic_usage(reported).cost_usd(Price(input=1, output=5, cache_write=1.25, cache_write_1h=2))
        == 4.5
    )


def test_cache_counts_beside_the_totals_are_read():
    usage = openai_usage({"prompt_tokens": 100, "cached_tokens": 60, "cache_creation_input_tokens": 30})
    assert (usage.fresh_tokens, usage.cached_tokens, usage.cache_write_tokens) == (10, 60, 30)


def test_anthropics_compaction_is_billed_beside_its_totals():
    totals = {"input_tokens": 4000, "output_tokens": 50, "output_tokens_details": {"thinking_tokens": 20}}
    compaction = {"type": "compaction", "input_tokens": 150_000, "output_tokens": 3000}
    usage = anthropic_usage(totals | {"iterations": [compaction, totals | {"type": "message"}]})
    assert usage._replace(steps=()) == Usage(154_000, 3050, reasoning_tokens=20)


LOCAL, PERPLEXITY = "http://127.0.0.1:4000/v1", "https://api.perplexity.ai"
THOUSANDS = {"prompt_tokens": 1000, "completion_tokens": 1000}
AUDIO = THOUSANDS | {
    "prompt_tokens_details": {"audio_tokens": 900},
    "completion_tokens_details": {"audio_tokens": 900},
}


def test_audio_has_its_own_rates_also_beside_a_given_price_and_over_samples():
    usage = openai_usage(AUDIO)
    assert usage.cost_usd(look_up_price("gpt-audio-mini")) == pytest.approx(0.0273)
    own = backend_price("gpt-audio-mini", LOCAL, Price(input=1, output=2, cached_input=0.1), {})
    assert usage.cost_usd(own) == pytest.approx(0.027 + 0.0003)
    for thrice in (summed([usage] * 3, calls=3), usage.for_calls(3)):
        assert thrice.cost_usd(own) == pytest.approx(3 * 0.0273)


@pytest.mark.parametrize(
    ("model", "url", "flavor", "reported"),
    [
        ("gpt-audio", "https://api.openai.com/v1", "chat", AUDIO),
        ("sonar-pro", PERPLEXITY, "default", THOUSANDS),
        (
            "sonar-deep-research",
            PERPLEXITY,
            "default",
            THOUSANDS | {"reasoning_tokens": 700, "citation_tokens": 4000, "num_search_queries": 21},
        ),
    ],
)
def test_a_reply_costs_what_the_catalogue_reads_in_it(model, url, flavor, reported):
    theirs = extract_usage({"model": model, "usage": reported}, provider_api_url=url, api_flavor=flavor)
    ours = openai_usage(reported).cost_usd(backend_price(model, url, None, {}))
    assert ours == pytest.approx(float(theirs.calc_price().total_price))


def test_every_listed_model_with_a_rate_for_media_or_files_charges_what_the_catalogue_does():
    media = {"audio_tokens": 300, "image_tokens": 200, "video_tokens": 100}
    cached = {"cached_tokens": 90, "cached_tokens_details": {"audio_tokens": 40, "image_tokens": 30}}
    reported = THOUSANDS | {"prompt_tokens_details": media | cached, "completion_tokens_details": media}
    counts = {f"{side}_{name}": count for side in ("input", "output") for name, count in media.items()}
    counts |= {"cache_audio_read_tokens": 40, "cache_image_read_tokens": 30, "cache_video_read_tokens": 0}
    theirs = CatalogueUsage(
        input_tokens=1000, output_tokens=1000, cache_read_tokens=90, storage_searches=2, **counts
    )
    urls = {"openai": "https://api.openai.com/v1", "google": "https://generativelanguage.googleapis.com/v1"}
    surcharged = 0
    for provider in (each for each in providers if each.id in urls):
        for model in provider.models:
            price = list_price(model.id, urls[provider.id])
            if price and provider.find_model(model.id) is model and price.in_force("").other_units:
                usd = openai_usage(reported, file_searches=2).cost_usd(price)
                assert usd == pytest.approx(float(model.calc_price(theirs, provider).total_price)), model.id
                surcharged += 1
    assert surcharged > 30


def test_audio_that_must_have_been_cached_has_that_rate():
    details = {"audio_tokens": 900, "cached_tokens": 600}
    theirs = CatalogueUsage(
        input_tokens=1000, input_audio_tokens=900, cache_read_tokens=600, cache_audio_read_tokens=500
    )
    ours = openai_usage({"prompt_tokens": 1000, "prompt_tokens_details": details})
    expected = float(calc_price(theirs, "gpt-realtime").total_price)
    assert ours.cost_usd(look_up_price("gpt-realtime")) == pytest.approx(expected)


def test_a_call_that_served_nothing_has_no_fee():
    assert Usage().cost_usd(Price(input=1, output=1, request=5)) == 0


def step(kind, input_tokens, output_tokens, model=None):
    return {"type": kind, "input_tokens": input_tokens, "output_tokens": output_tokens, "model": model}


def listed_usd(model, input_tokens, output_tokens):
    counts = CatalogueUsage(input_tokens=input_tokens, output_tokens=output_tokens)
    return float(calc_price(counts, model).total_price)


def test_an_advisor_is_billed_at_its_own_models_price():
    steps = [step("message", 400, 90), step("advisor_message", 800, 1600, "claude-opus-4-6")]
    steps += [step("message", 1300, 400)]
    usage = anthropic_usage({"input_tokens": 1700, "output_tokens": 490, "iterations": steps})
    expected = listed_usd("claude-haiku-4-5", 1700, 490) + listed_usd("claude-opus-4-6", 800, 1600)
    assert usage.cost_usd(look_up_price("claude-haiku-4-5")) == pytest.approx(expected)


def test_steps_do_not_add_up_to_a_long_prompt():
    price = Price(input=1, output=0, above={200_000: Price(input=2, output=0)})
    steps = [step("compaction", 180_000, 0), step("message", 30_000, 0)]
    assert anthropic_usage({"input_tokens": 30_000, "iterations": steps}).cost_usd(price) == pytest.approx(
        0.21
    )


def test_a_model_that_stood_in_is_billed_at_its_own_price():
    steps = [
        step("message", 500, 0, "claude-opus-4-6"),
        step("fallback_message", 400, 200, "claude-haiku-4-5"),
    ]
    usage = anthropic_usage({"input_tokens": 400, "output_tokens": 200, "iterations": steps})
    expected = listed_usd("claude-haiku-4-5", 400, 200)
    assert usage.cost_usd(look_up_price("claude-opus-4-6")) == pytest.approx(expected)


ODD = st.one_of(st.integers(-5, 3000), st.none(), st.just("9"), st.just(1e300), st.just([1]))
DETAILS = st.dictionaries(st.sampled_from(["audio_tokens", "image_tokens", "cached_tokens"]), ODD) | ODD


@given(DETAILS, DETAILS)
def test_counts_that_contradict_each_other_still_give_a_sane_bill(prompt, answer):
    usage = openai_usage(THOUSANDS | {"prompt_tokens_details": prompt, "completion_tokens_details": answer})
    assert 0 < usage.cost_usd(look_up_price("gpt-realtime")) <= 1000 * (32 + 64) / 1e6 + 1e-9


def test_speech_is_billed_by_the_second_or_the_character():
    assert openai_usage({"type": "duration", "seconds": 60}).cost_usd(
        look_up_price("whisper-1")
    ) == pytest.approx(0.006)
    assert Usage(others=(("input_characters", 1000),)).cost_usd(look_up_price("tts-1")) == 0.015
