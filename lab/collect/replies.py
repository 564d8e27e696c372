"""Read a backend's reply as an answer, or as the reason why there is none."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from proberoute.backends.attempt import Attempt
from proberoute.backends.errors import Headers
from proberoute.lab.collect.journal import KeptAnswer


def answer_of(attempt: Attempt) -> KeptAnswer | None:
    """None unless this is a finished completion."""
    if attempt.fault or not attempt.reading.finishes or (text := attempt.answer.text) is None:
        return None
    receipt, first_token = attempt.receipt(), _first_token(attempt.reply)
    tokens = receipt.usage.input_tokens, receipt.usage.output_tokens
    return KeptAnswer(text, attempt.reading.cut_off, *tokens, receipt.cost_usd or 0, first_token)


def _first_token(reply: dict[str, Any]) -> dict[str, float]:
    with suppress(ValueError, LookupError, TypeError):
        likeliest = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return {str(each["token"]): min(float(each["logprob"]), 0) for each in likeliest}
    return {}


def describe_failure(attempt: Attempt) -> str:
    """The status, and the start of what the backend says, without its key or any terminal escape."""
    message = str(attempt.fault.as_object().get("message")) if attempt.fault else "it holds no answer"
    return f"HTTP {attempt.status}: {''.join(filter(str.isprintable, message[:160]))}"


def retry_after_s(reply_headers: Headers) -> float | None:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in reply_headers}
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
