"""The ways to run a model: on ONNX Runtime, on torch, or on a vLLM server."""

import os
from importlib.util import find_spec

from proberoute.probes.errors import EncoderError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to its maker

INSTALL_TORCH = "install proberoute's `torch` extra, or run: pip install torch transformers"


def has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("transformers"))


def require_torch(what: str) -> None:
    if not has_torch():
        raise EncoderError(f"{what} needs torch; {INSTALL_TORCH}")
