"""One request put into another API, and the way back for its reply."""

from proberoute.backends.apis import APIS
from proberoute.backends.apis.api import Json
from proberoute.backends.state import State
from proberoute.backends.translate import chat, messages, responses
from proberoute.backends.translate.reply import ReplyWriter
from proberoute.backends.translate.request import NeutralRequest, UntranslatableError, present
from proberoute.backends.usage import Usage
from proberoute.router.known import ApiName

_REQUESTS = {"chat": chat, "responses": responses, "messages": messages}
_READERS: dict[ApiName, type[chat.ChatReader | responses.ResponsesReader | messages.MessagesReader]] = {
    "chat": chat.ChatReader,
    "responses": responses.ResponsesReader,
    "messages": messages.MessagesReader,
}
_WRITERS: dict[ApiName, type[ReplyWriter]] = {
    "chat": chat.ChatWriter,
    "responses": responses.ResponsesWriter,
    "messages": messages.MessagesWriter,
}
# A body has whatever shape its sender gave it.
_ODD_SHAPE = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


class Translation:
    """`body` asks the same in the backend's API, and `dropped` names what it harmlessly leaves out."""

    def __init__(self, body: Json, client_api: ApiName, backend_api: ApiName) -> None:
        """Raises UntranslatableError if meaning would be lost."""
        self.client_api, self.backend_api, self.client_body = client_api, backend_api, body
        try:
            self.request: NeutralRequest = _REQUESTS[client_api].read_request(body)
            self.request.streams = body.get("stream") is True
            self.request.sampling = present(temperature=body.get("temperature"), top_p=body.get("top_p"))
            self.body: Json = _REQUESTS[backend_api].write_request(self.request)
            self.body |= present(stream=self.request.streams or None)
        except _ODD_SHAPE:
            raise UntranslatableError("a field of an unexpected shape") from None
        if self.request.tool_choice == "required" and "tools.web_search" in self.request.dropped:
            raise UntranslatableError("a tool of type `web_search`")
        self.dropped = sorted(self.request.dropped)


class TranslatedReply:
    """One reply on its way back. Its usage, and whether it ended well, are for the backend's Api to read."""

    def __init__(self, translation: Translation) -> None:
        self._client_api, self.backend_api = APIS[translation.client_api], APIS[translation.backend_api]
        self._writer = _WRITERS[translation.client_api](translation.request, translation.client_body)
        self._read = _READERS[translation.backend_api](self._writer).read
        self.state: list[State] = self._writer.state  # as the client gets it

    @property
    def events_written(self) -> int:
        return self._writer.events_written

    def feed(self, event: Json) -> bytes:
        """Takes one event, or a whole reply. Gives the events for the client that it brings."""
        try:
            self._read(event)
        except _ODD_SHAPE:
            raise UntranslatableError("a field of an unexpected shape") from None
        return self._writer.take_events()

    def finish(self, odd_ending: str | None = None) -> bytes:
        self._writer.finish(odd_ending)
        return self._writer.take_events()

    def last_bytes(self, usage: Usage) -> bytes:
        """The stream's last events, or the whole of a plain reply."""
        return self._writer.last_bytes(usage)

    def error_events(self, error: Json) -> bytes:
        first = self._client_api.error_event(error, self._writer.events_written)
        self._writer.events_written += 1
        self._writer.write_failure(error)
        return first + self._writer.take_events()
