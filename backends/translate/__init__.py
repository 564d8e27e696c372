"""Translation among Chat Completions, Responses and Messages, for a backend that lacks the client's API.

Each API has a reader and a writer for requests (`*_request.py`) and for replies (`*_reply.py`). They meet in
the neutral forms of `request.py` and `reply.py`, and `translation.py` joins them.
"""
