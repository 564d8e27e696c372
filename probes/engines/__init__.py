"""The ways to run the first layers of an encoder. Each turns token ids into hidden states."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to its maker
