"""A step that asked several times: pick one of its answers, which goes out with the usage of them all."""

from typing import NamedTuple

from proberoute.backends.attempt import Attempt
from proberoute.backends.client import Json, encode_json, json_object
from proberoute.backends.picking import Picker
from proberoute.backends.stream import event_data
from proberoute.backends.usage import Usage, as_openai_usage


class _Sample(NamedTuple):
    text: str
    cut_off: bool


async def pick_sample(samples: list[Attempt], total: Usage, picker: Picker) -> Attempt:
    """With fewer than half of the samples, it is one that failed."""
    whole = [sample for sample in samples if sample.is_whole]
    if 2 * len(whole) < len(samples):
        return next(sample for sample in samples if not sample.is_whole)
    answers = [_Sample(sample.answer.text or "", sample.reading.cut_off) for sample in whole]
    picked, usage = whole[await picker.pick(samples[0].request.history, answers)], as_openai_usage(total)
    picked.headers = [*picked.headers, (b"x-samples-answered", b"%d/%d" % (len(whole), len(samples)))]
    if picked.translated:
        picked.show_usage(total)
    elif picked.events:
        picked.events.held = [_with_usage(event, usage) for event in picked.events.held]
    else:
        picked.content = picked.deployment.redact_answer(encode_json(picked.reply | {"usage": usage}))
    return picked


def _with_usage(raw: bytes, usage: Json) -> bytes:
    event = json_object(event_data(raw) or b"") if b'"usage"' in raw else {}
    return b"data: " + encode_json(event | {"usage": usage}) + b"\n\n" if event.get("usage") else raw
