"""Route each prompt to the cheapest model that can answer it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from proberoute.probes.errors import ProberouteError
    from proberoute.router.plan import Candidate, Plan
    from proberoute.router.router import Router

__all__ = ["Candidate", "Plan", "ProberouteError", "Router"]

_HOMES = {
    "Candidate": "router.plan",
    "Plan": "router.plan",
    "ProberouteError": "probes.errors",
    "Router": "router.router",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `proberoute --help` does not wait for numpy.
    if name not in _HOMES:
        raise AttributeError(f"module 'proberoute' has no attribute {name!r}")
    return getattr(import_module(f"proberoute.{_HOMES[name]}"), name)
