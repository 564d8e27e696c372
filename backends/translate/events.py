"""A backend's stream and its errors, as a client of another API must get them."""

from collections.abc import Callable

from proberoute.backends.apis.api import Api, Reading
from proberoute.backends.client import Deployment, json_object
from proberoute.backends.errors import HttpError
from proberoute.backends.faults import BackendFault, broken_reply
from proberoute.backends.request import ModelRequest
from proberoute.backends.stream import EventReader, event_data
from proberoute.backends.translate.reply import ReplyWriter
from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.usage import Usage

# Agents shorten their history on this error. Claude Code knows it by its words, and Codex by its code.
_TOO_LONG_WORDS, _TOO_LONG_CODE = "prompt is too long", "context_length_exceeded"


class TranslatedEvents(EventReader):
    """It reads the backend's events as any other reader does, but holds the client's in their place."""

    def __init__(
        self,
        request: ModelRequest,
        api: Api,
        deployment: Deployment,
        reading: Reading,
        reply: ReplyWriter,
        usage: Callable[[], Usage],
    ) -> None:
        super().__init__(request, api, deployment, reading, hides_usage=True)
        self._reply, self._usage = reply, usage
        self._is_finished = self._owes_last_events = False

    def skims(self, chunk: bytes) -> bool:
        return False

    def take_held(self) -> bytes:
        if self._owes_last_events:  # they give the usage, which for samples is known only once all are in
            self._owes_last_events = False
            self.held.append(self._deployment.redact_answer(self._reply.last_bytes(self._usage())))
        return super().take_held()

    def _hold(self, event: bytes) -> None:
        if self._is_finished:
            return
        reply = self._reply
        if self.fault:
            self._is_finished, self.fault = True, in_clients_form(self.fault, self._request)
            self.held.append(reply.error_events(self._request.api, self.fault.as_object()))
            return
        try:
            data = event_data(event)
            written = reply.feed(json_object(data)) if data and data != b"[DONE]" else b""
            if self.has_ended or not event:
                written += reply.finish(self._reading.odd_ending)
                self._is_finished = self._owes_last_events = self.has_ended = True
        except UntranslatableError:
            self.has_ended = False  # for the client it has not, so it is sent an error
            raise
        self.count = reply.events_written
        if written or self._is_finished:
            self.held.append(self._deployment.redact_answer(written))


def in_clients_form(fault: BackendFault, request: ModelRequest) -> BackendFault:
    """The backend's own words, in the error object that the client's SDK expects."""
    own = fault.as_object()
    message, code = str(own.get("message") or fault), own.get("code")
    if message.startswith(_TOO_LONG_WORDS):
        code = _TOO_LONG_CODE
    elif code == _TOO_LONG_CODE:
        message = f"{_TOO_LONG_WORDS}: {message}"
    param = own["param"] if isinstance(own.get("param"), str) else None
    error = HttpError(fault.status, code if isinstance(code, str) else fault.code, message, param)
    fault.body = error.as_body(request.api.path)
    return fault


def untranslatable(deployment: Deployment, error: UntranslatableError, was_sent: bool) -> BackendFault:
    if was_sent:
        return broken_reply(deployment, f"this cannot be translated: {error}", "botched")
    message = f"this cannot be translated for backend {deployment.config.name!r}: {error}"
    return BackendFault(400, "rejected", message, is_billed=False)
