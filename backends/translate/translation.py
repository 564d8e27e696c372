"""One request put into another API, and the way back for its reply."""

from collections.abc import Callable

from proberoute.backends.apis.api import Json
from proberoute.backends.translate import chat, messages, responses
from proberoute.backends.translate.reply import Reader, ReplyWriter
from proberoute.backends.translate.request import ODD_SHAPE, NeutralRequest, UntranslatableError, present
from proberoute.router.known import ApiName

_REQUESTS = {"chat": chat, "responses": responses, "messages": messages}
_READERS: dict[ApiName, Callable[[ReplyWriter], Reader]] = {
    "chat": chat.ChatReader,
    "responses": responses.ResponsesReader,
    "messages": messages.MessagesReader,
}
_WRITERS: dict[ApiName, type[ReplyWriter]] = {
    "chat": chat.ChatWriter,
    "responses": responses.ResponsesWriter,
    "messages": messages.MessagesWriter,
}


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
        except ODD_SHAPE:
            raise UntranslatableError("a field of an unexpected shape") from None
        if self.request.tool_choice == "required" and "tools.web_search" in self.request.dropped:
            raise UntranslatableError("a tool of type `web_search`")
        self.dropped = sorted(self.request.dropped)

    def reply(self) -> ReplyWriter:
        """For one reply. Its usage, and whether it ended well, are for the backend's Api to read."""
        return _WRITERS[self.client_api](self.request, self.client_body, _READERS[self.backend_api])
