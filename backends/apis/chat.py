"""OpenAI's Chat Completions."""

import re

import orjson

from proberoute.backends.apis.api import TEXT, Api, Event, Json, Reading, checked_messages, error_in
from proberoute.backends.state import state_in


class ChatApi(Api):
    name = "chat"
    path = "/chat/completions"
    text_event = re.compile(
        rb'data: ?\{[^{}\r\n]*+\{(?:"index": ?\d+, ?)?"delta": ?'
        rb'\{"(?:content|reasoning|reasoning_content)": ?'
        + TEXT
        + rb'\}(?:, ?"\w+": ?(?:null|\d+))*+\}\](?:, ?"(?!error)\w+": ?(?:null|"\w*"))*+\}\n\n'
    )

    def history(self, body: Json) -> list[Json]:
        return checked_messages(body)

    def read_event(self, event: Json, reading: Reading) -> Event:
        kind = Event.QUIET
        if isinstance(usage := event.get("usage"), dict):
            reading.usage = usage
            # Some servers put running counts on every chunk, also on the one that gives the role.
            if reading.finishes or not event.get("choices"):
                kind = Event.USAGE
        if error := error_in(event):
            reading.error = error
            return Event.ERROR
        for choice in event.get("choices") or ():
            for name, value in (choice.get("delta") or {}).items():
                if value and name != "role":
                    kind = Event.OUTPUT
                    reading.saw_output(value)
                    if not isinstance(value, str):
                        reading.state += state_in({name: value})
            if choice.get("finish_reason"):
                kind = Event.OUTPUT
                reading.finishes += 1
        return kind

    def read_done(self, reading: Reading) -> Event | None:
        return Event.END if reading.finishes else None

    def is_whole(self, body: Json, reading: Reading) -> bool:
        # Some servers never send [DONE].
        return reading.finishes >= (body["n"] if isinstance(body.get("n"), int) else 1)

    def error_event(self, error: Json, events_sent: int) -> bytes:
        return b"data: " + orjson.dumps({"error": error}) + b"\n\n"
