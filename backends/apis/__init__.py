"""Where the three APIs differ: the history in a request, and the usage and the end of a reply."""

from proberoute.backends.apis.chat import ChatApi
from proberoute.backends.apis.messages import MessagesApi
from proberoute.backends.apis.responses import ResponsesApi

CHAT, RESPONSES, MESSAGES = ChatApi(), ResponsesApi(), MessagesApi()
APIS = {api.name: api for api in (CHAT, RESPONSES, MESSAGES)}
