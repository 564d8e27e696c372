"""A Llama-style model's weights and settings, read without torch, and how the int8 engines round them."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from proberoute.probes.checkpoint import Checkpoint
from proberoute.probes.prediction import Floats

TURNED_TOGETHER = 32
# A few channels are far larger than the rest and would use up the 8 bits. Turning inputs and weights
# by the same orthogonal matrix leaves their product unchanged, and spreads those channels out.
HADAMARD = (reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5) / TURNED_TOGETHER**0.5).astype(np.float32)
_MAX_BLOCK_WEIGHTS = 1_800_000_000  # an ONNX graph is one protobuf message, of at most 2 GB


class Weights:
    """Tensors by name, each read when it is asked for. Names start with "model.", whatever the file says."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import ml_dtypes  # noqa: F401 (it teaches numpy bfloat16, in which most weights are stored)

        self.config = checkpoint.config
        files = [safe_open(path, framework="numpy") for path in checkpoint.weight_files]
        self._homes = {
            f"model.{key.removeprefix('model.')}": (file, key)
            for file in files
            for key in file.keys()  # noqa: SIM118
        }
        self.names = self._homes.keys()

    def stored(self, name: str) -> Floats:
        if name not in self.names:
            raise ValueError(f"its weights have no {name}")
        file, key = self._homes[name]
        tensor: Floats = file.get_tensor(key)
        return tensor

    def __getitem__(self, name: str) -> Floats:
        return self.stored(name).astype(np.float32, copy=False)


def runs_in_int8(config: Mapping[str, Any]) -> bool:
    if config.get("model_type") not in ("llama", "qwen2") or config.get("hidden_act") != "silu":
        return False
    width, inner = config["hidden_size"], config["intermediate_size"]
    return (
        _rope(config)["rope_type"] in ("default", "linear", "llama3")
        and not any(config.get(key) for key in ("quantization_config", "use_sliding_window"))
        and all(size % TURNED_TOGETHER == 0 for size in (width, inner, head_size(config)))
        and block_weights(config) < _MAX_BLOCK_WEIGHTS
    )


def block_weights(config: Mapping[str, Any]) -> int:
    """How many one block has, at most."""
    return int(config["hidden_size"] * (4 * config["hidden_size"] + 3 * config["intermediate_size"]))


def head_size(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def key_heads(config: Mapping[str, Any]) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def rotary_speeds(config: Mapping[str, Any]) -> Floats:
    """The angle by which each pair of a head's channels turns from one token to the next."""
    rope, size = _rope(config), head_size(config)
    speeds: Floats = rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
    if rope["rope_type"] == "linear":
        speeds /= rope["factor"]
    if rope["rope_type"] == "llama3":  # only the pairs that turn seldom in the first window are slowed
        turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
        speeds *= np.interp(
            turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
        )
    return speeds


def to_int8(weights: Floats, finely: bool = False) -> tuple[NDArray[np.int8], Floats]:
    """A linear layer's turned weights, and each output's scale.

    AVX2 adds each two neighbouring products in 16 bits, so no two neighbours may add up to more than 128.
    Rounding `finely` uses all of that room, which halves the error. Probes were trained without it.
    """
    turned = _turned(weights)
    if finely:
        scale = np.maximum(_peaks(turned), _peaks(turned[:, ::2] + turned[:, 1::2])) / 127
    else:
        scale = _peaks(turned) / 64
    scale = np.maximum(scale, 1e-12)
    turned /= scale[:, None]
    return np.rint(turned, out=turned).astype(np.int8), scale


def as_in_int8(name: str, weights: Floats) -> Floats:
    """Rounding shifts all states one way. To a probe of very alike prompts, unshifted ones look foreign."""
    if not name.endswith("_proj.weight"):
        return weights
    weights8, scale = to_int8(weights.astype(np.float32))
    return _turned(weights8 * scale[:, None]).astype(weights.dtype)  # the turn is its own inverse


def _turned(weights: Floats) -> Floats:
    turned: Floats = (weights.reshape(-1, TURNED_TOGETHER) @ HADAMARD).reshape(weights.shape)
    return turned


def _peaks(rows: Floats) -> Floats:
    peaks: Floats = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    return peaks


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_type": given.get("type", "default"), "rope_theta": config.get("rope_theta", 1e4), **given}
