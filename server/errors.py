"""Errors as a client sees them."""

from proberoute.backends.errors import Headers, HttpError

__all__ = ["ClientLeftError", "Headers", "HttpError"]


class ClientLeftError(Exception):
    """Nobody is left to answer."""
