"""Translation among Chat Completions, Responses and Messages, for a backend that lacks the client's API.

Each API's file reads and writes its requests and replies. They meet in the neutral forms of `request.py` and
`reply.py`, and `translation.py` joins them.
"""
