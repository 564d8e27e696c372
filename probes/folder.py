"""The probe folder on disk: probe.json and probe.safetensors. It holds no pickle and no prompt text."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import ValidationError

from proberoute.probes.answers.checks import Checks
from proberoute.probes.answers.heads import AnswerHeads
from proberoute.probes.engines.vllm import EncoderServer
from proberoute.probes.error_types import TypeHeads
from proberoute.probes.errors import ProbeError, describe_invalid
from proberoute.probes.familiarity import Familiarity
from proberoute.probes.heads import Linear
from proberoute.probes.instructions import InstructionHeads
from proberoute.probes.probe import HeldOut, Probe, ProbeCard
from proberoute.probes.skim import Skim

FORMAT_VERSION = 2  # 1 had no checks, and judged the start of a stream
_CARD, _TENSORS = "probe.json", "probe.safetensors"
_FINGERPRINT = "fingerprint"
# The fields of Probe that are dataclasses of arrays. One that is None is left out of the folder.
_PARTS = {
    "linear": Linear,
    "familiarity": Familiarity,
    "held_out": HeldOut,
    "type_heads": TypeHeads,
    "answer_heads": AnswerHeads,
    "checks": Checks,
    "instruction_heads": InstructionHeads,
    "instruction_familiarity": Familiarity,
    "skim": Skim,
}


def check_writable(folder: Path) -> None:
    """Fail before training, not after it."""
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ProbeError(
            f"cannot write the probe to {folder}: {nearest} is not a folder that you may write to"
        )


def save_probe(probe: Probe, folder: Path) -> None:
    arrays = {
        f"{part}.{field.name}": np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else None)
        for part in _PARTS
        if (held := getattr(probe, part)) is not None
        for field in dataclasses.fields(held)
        if (array := getattr(held, field.name)) is not None
    }
    tensors = safetensors.numpy.save({**arrays, _FINGERPRINT: np.array(probe.fingerprint, np.float32)})
    card = probe.card.model_dump(mode="json")
    stored = {"format_version": FORMAT_VERSION, "checksum": _checksum(card, tensors), **card}
    files = {_TENSORS: tensors, _CARD: json.dumps(stored, indent=1).encode() + b"\n"}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Both are written before either is replaced, so that a full disk leaves the old probe whole.
        for name, content in files.items():
            (folder / f"{name}.new").write_bytes(content)
        for name in files:
            (folder / f"{name}.new").replace(folder / name)
    except OSError as error:
        raise ProbeError(f"cannot write the probe to {folder}: {error}") from error


def load_probe(folder: Path, server: EncoderServer | None = None) -> Probe:
    if not (folder / _CARD).is_file():
        raise ProbeError(f"there is no probe in {folder} (no {_CARD}); make one with `proberoute train`")
    damaged = f"the probe in {folder} is damaged"
    try:
        stored = json.loads((folder / _CARD).read_bytes())
        if not isinstance(stored, dict):
            raise ValueError(f"{_CARD} is not a JSON object")
        if (version := stored.pop("format_version", None)) not in (1, FORMAT_VERSION):
            raise ProbeError(
                f"the probe in {folder} has format version {version}, and this proberoute reads up to "
                f"{FORMAT_VERSION}; upgrade proberoute, or train the probe again"
            )
        checksum = stored.pop("checksum", None)
        card = ProbeCard.model_validate(stored)
        tensors = (folder / _TENSORS).read_bytes()
        if checksum != _checksum(stored, tensors):
            raise ValueError(f"{_TENSORS} does not match {_CARD}: one was cut short, edited or replaced")
        arrays = safetensors.numpy.load(tensors)
        if _FINGERPRINT not in arrays:
            raise ValueError(f"{_TENSORS} has no fingerprint of the encoder")
    except ValidationError as error:
        raise ProbeError(f"{damaged}: {_CARD}: {describe_invalid(error)}") from error
    except (OSError, ValueError) as error:
        raise ProbeError(f"{damaged}: {error}. Copy it again, or train it again") from error
    parts = {part: kind(**fields) for part, kind in _PARTS.items() if (fields := _under(part, arrays))}
    return Probe(card, **parts, fingerprint=arrays[_FINGERPRINT], server=server)


def _under(part: str, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    return {name.partition(".")[2]: array for name, array in arrays.items() if name.startswith(f"{part}.")}


def _checksum(card: dict[str, Any], tensors: bytes) -> str:
    """Ties the tensors to the heads and encoder they were fitted for. The encoder may move: it is pinned."""
    encoder = {key: value for key, value in card["encoder"].items() if key != "model"}
    return hashlib.sha256(json.dumps([encoder, card["heads"]], sort_keys=True).encode() + tensors).hexdigest()
