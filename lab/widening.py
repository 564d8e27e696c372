"""Make a model's last hidden state carry earlier ones too, since a pooling server returns only the last.

The residual stream gets one more lane for each earlier layer. Blocks up to that layer write a faint copy
of their output there and later blocks write nothing, so the lane keeps that layer's state to the end.
No block reads the extra lanes, and they are too faint to move a norm. The final norm amplifies them again.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from proberoute.probes.prediction import Floats

WIDENABLE = ("llama", "mistral", "qwen2", "qwen3")
_FAINT = 2.0**-7  # a power of two loses no bits; it moves a norm by about its square


def widen(
    config: dict[str, Any], weights: dict[str, Floats], layers: Sequence[int]
) -> tuple[dict[str, Any], dict[str, Floats]]:
    """A lane for each of `layers`, in order. The last is the model's own stream."""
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
    return config, {
        name: _widened(name, weight, layers).astype(weight.dtype) for name, weight in weights.items()
    }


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
