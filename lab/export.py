"""Cut an encoder down to a checkpoint whose output, under vLLM, is the states that a probe reads."""

import json
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from proberoute.lab.widening import WIDENABLE, widen
from proberoute.probes.checkpoint import Checkpoint, find_checkpoint
from proberoute.probes.engines.llama_weights import Weights, as_in_int8, runs_in_int8
from proberoute.probes.engines.vllm import SERVE_FLAGS
from proberoute.probes.errors import EncoderError
from proberoute.probes.prediction import Floats
from proberoute.probes.spec import EncoderSpec

# The final norm's weight that leaves a state's direction alone. A norm that subtracts the mean has none.
_NEUTRAL_NORM = dict.fromkeys((*WIDENABLE, "phi3"), 1) | {
    "gemma2": 0,
    "gemma3_text": 0,
}
_MARK = "proberoute_layers"  # in config.json: tells an export from a model that must not be overwritten


def export_encoder(spec: EncoderSpec, out: Path, exact_weights: bool = False) -> None:
    checkpoint = find_checkpoint(spec.model, spec.revision)
    _check_exportable(spec, checkpoint.config)
    try:
        _check_replaceable(out)
        config, weights = _cut(checkpoint, spec.depth)
        if not exact_weights and runs_in_int8(checkpoint.config):
            weights = {name: as_in_int8(name, weight) for name, weight in weights.items()}
        if len(spec.layers) > 1:
            config, weights = widen(config, weights, spec.layers)
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=out, prefix=".new") as staging:  # a full disk leaves the old one whole
            _write(Path(staging), config | {_MARK: spec.layers}, weights, checkpoint.folder)
            for path in sorted(Path(staging).iterdir()):
                path.replace(out / path.name)
    except (OSError, SafetensorError) as error:
        raise EncoderError(f"cannot export {spec.model} to {out}: {error}") from error


def serve_command(spec: EncoderSpec, folder: Path) -> str:
    return f"vllm serve {shlex.quote(str(folder))} {SERVE_FLAGS} --max-model-len {max(1024, spec.max_tokens)}"


def _check_exportable(spec: EncoderSpec, config: Mapping[str, Any]) -> None:
    kind = config.get("model_type")
    if kind not in _NEUTRAL_NORM or config.get("quantization_config"):
        raise EncoderError(
            f"{spec.model} ({kind}) cannot be exported. Run it without vLLM, or choose an unquantised "
            f"model of one of these kinds: {', '.join(_NEUTRAL_NORM)}"
        )
    if len(spec.layers) > 1 and kind not in WIDENABLE:
        raise EncoderError(
            f"the probe reads {len(spec.layers)} layers, and vLLM can give only one of a {kind}. Export with "
            f"`--encoder {spec.model} --depth {spec.depth}`, serve that, and train again with the same two "
            "options and --encoder-url"
        )


def _check_replaceable(out: Path) -> None:
    config = out / "config.json"
    holds_a_model = config.exists() or any(out.glob("*.safetensors"))
    if holds_a_model and not (config.exists() and _MARK.encode() in config.read_bytes()):
        raise EncoderError(f"{out} holds a model or a probe that is not an export; choose another --out")


def _cut(checkpoint: Checkpoint, depth: int) -> tuple[dict[str, Any], dict[str, Floats]]:
    """The first `depth` blocks, with no head, and a final norm that only rescales."""
    kept = ("model.embed_tokens.", "model.norm.", *(f"model.layers.{index}." for index in range(depth)))
    every = Weights(checkpoint)
    weights = {name: every.stored(name) for name in every.names if name.startswith(kept)}
    config = {**checkpoint.config, "num_hidden_layers": depth, "tie_word_embeddings": True}
    weights["model.norm.weight"] = np.full_like(
        weights["model.norm.weight"], _NEUTRAL_NORM[config["model_type"]]
    )
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][:depth]
    config.pop("auto_map", None)  # it names code that is not copied
    return config, weights


def _write(folder: Path, config: dict[str, Any], weights: dict[str, Floats], source: Path) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # vLLM may run as another user
    for path in source.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
