"""Cut an encoder down to a checkpoint whose output, under vLLM, is the states that a probe reads."""

import json
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from proberoute.probes.checkpoint import Checkpoint, find_checkpoint
from proberoute.probes.engines.llama_weights import Weights, as_in_int8, runs_in_int8
from proberoute.probes.engines.vllm import SERVE_FLAGS
from proberoute.probes.errors import EncoderError
from proberoute.probes.prediction import Floats
from proberoute.probes.spec import EncoderSpec

_WIDENABLE = ("llama", "mistral", "qwen2", "qwen3")
_FAINT = 2.0**-7  # a power of two loses no bits; it moves a norm by about its square
# The final norm's weight that leaves a state's direction alone. A norm that subtracts the mean has none.
_NEUTRAL_NORM = dict.fromkeys((*_WIDENABLE, "phi3"), 1) | {"gemma2": 0, "gemma3_text": 0}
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
            config, weights = _widen(config, weights, spec.layers)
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
    if len(spec.layers) > 1 and kind not in _WIDENABLE:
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
    neutral = _NEUTRAL_NORM[config["model_type"]]
    weights["model.norm.weight"] = np.full_like(weights["model.norm.weight"], neutral)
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


def _widen(
    config: dict[str, Any], weights: dict[str, Floats], layers: Sequence[int]
) -> tuple[dict[str, Any], dict[str, Floats]]:
    """Make the last hidden state carry earlier ones too, since a pooling server returns only the last.

    The residual stream gets one more lane for each earlier layer. Blocks up to that layer write a faint copy
    of their output there and later blocks write nothing, so the lane keeps that layer's state to the end.
    No block reads the extra lanes, and they are too faint to move a norm. The final norm amplifies them.
    """
    lanes, width = len(layers), config["hidden_size"]
    config = config | {
        "hidden_size": lanes * width,
        "head_dim": config.get("head_dim") or width // config["num_attention_heads"],
        "rms_norm_eps": config["rms_norm_eps"] / lanes,
    }
    if config["model_type"] == "qwen2":
        # vLLM ignores a Qwen2's head_dim. A Llama with biases in its attention is the same model.
        config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "attention_bias": True}
        blank = np.zeros_like(weights["model.norm.weight"])
        weights = weights | {f"model.layers.{at}.self_attn.o_proj.bias": blank for at in range(layers[-1])}
    return config, {name: _widened(name, each, layers).astype(each.dtype) for name, each in weights.items()}


def _widened(name: str, weight: Floats, layers: Sequence[int]) -> Floats:
    extra = layers[:-1]
    match name.split(".")[1:]:
        case ["embed_tokens", "weight"]:
            return _lanes(weight, [_FAINT] * len(extra), axis=1)
        case ["layers", index, _, "o_proj" | "down_proj", _]:
            return _lanes(weight, [_FAINT * (int(index) < layer) for layer in extra], axis=0)
        case ["layers", _, _, "q_proj" | "k_proj" | "v_proj" | "gate_proj" | "up_proj", "weight"]:
            return _lanes(weight, [0] * len(extra), axis=1)
        case ["layers", _, "input_layernorm" | "post_attention_layernorm", "weight"]:
            # A norm now averages over nearly empty lanes as well, which this undoes.
            return _lanes(weight.astype(np.float32) / len(layers) ** 0.5, [0] * len(extra), axis=0)
        case ["norm", "weight"]:
            return _lanes(weight, [1 / _FAINT] * len(extra), axis=0)
    return weight


def _lanes(weight: Floats, scales: Sequence[float], axis: int) -> Floats:
    return np.concatenate([*(weight * scale for scale in scales), weight], axis)
