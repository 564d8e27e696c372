import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberoute.probes.answers.signs import Gist
from proberoute.probes.answers.structure import fit_to_request

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "array", "items": {"type": "integer"}}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"type": "string", "enum": ["Oslo", "Rome"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "name": "weather", "parameters": SCHEMA},
    {"name": "weather", "input_schema": SCHEMA},
]
FORMATS = [
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
]
KEYS = st.sampled_from(["type", "$ref", "required", "properties", "items", "enum", "name", "#", "object"])
JSON = st.recursive(
    st.none() | st.floats() | st.booleans() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


def call(arguments, name="weather"):
    return json.dumps({"name": name, "arguments": arguments})


@pytest.mark.parametrize(
    ("value", "fit"),
    [
        ({"city": "Oslo", "days": [1]}, "fits"),
        ({"city": "Oslo", "days": ["1"]}, "misfits"),
        ({"city": "Bern"}, "misfits"),
        ({"city": "Oslo", "hours": 1}, "misfits"),
        ({"days": [1]}, "broken"),
    ],
)
def test_calls_and_json_are_held_to_their_schema_in_every_api(value, fit):
    assert {fit_to_request(f"Looking.\n{call(value)}", {"tools": [tool]}) for tool in TOOLS} == {fit}
    assert {fit_to_request(json.dumps(value), params) for params in FORMATS} == {fit}


def test_an_unknown_tool_and_text_in_place_of_json_are_broken():
    assert fit_to_request(call({"city": "Oslo"}, "time"), {"tools": TOOLS}) == "broken"
    assert fit_to_request(call('{"city": '), {"tools": TOOLS}) == "broken"
    assert fit_to_request("Oslo", FORMATS[0]) == "broken"
    assert fit_to_request("Which city?", {"tools": TOOLS}) == "fits"


@pytest.mark.parametrize(
    ("one", "other", "same_claim", "same_ending"),
    [
        ("So the answer is 18.", "6 * 3 = 18, so she has $18.00", True, False),
        ("So the answer is 18.", "So the answer is 19.", False, False),
        (
            '{"why": "a", "answer": "[1, 2]"}',
            '```json\n{"why": "b",\n"answer": "\'[1,2]\'"\n}\n```',
            True,
            True,
        ),
        (f"{call({'a': 1})}\n{call({'b': 2.0})}", f"{call({'b': 2})}\n{call({'a': 1})}", True, False),
        (call({"a": 1}), call({"b": 1}), False, True),
    ],
)
def test_agreement_ignores_wording_and_the_order_of_calls(one, other, same_claim, same_ending):
    first, second = (Gist.of("How many?", {}, text, 10, math.nan) for text in (one, other))
    assert first.agreement(second) == second.agreement(first)
    assert first.agreement(second)[:2] == (same_claim, same_ending)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(JSON, JSON, st.text(max_size=20))
def test_any_answer_to_any_schema_has_finite_signs(value, schema, text):
    wants_json = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    for params in ({"tools": [{"name": "weather", "input_schema": schema}]}, {"tools": schema}, wants_json):
        for answer in (call(value), json.dumps(value), text):
            assert np.isfinite(Gist.of(text, params, answer, 1, 0).signs).all()
