"""The first blocks of a Llama-style model as an int8 ONNX graph, built straight from its weights.

Building takes under a second and needs no torch, which is what keeps the gateway small and quick to start.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from proberoute.probes.prediction import Floats

_BLOCK = 32
# A few channels are far larger than the rest and would use up the 8 bits. Turning inputs and weights
# by the same orthogonal matrix leaves their product unchanged, and spreads those channels out.
_HADAMARD = (reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5) / _BLOCK**0.5).astype(np.float32)
_WEIGHT_LIMIT = 64  # beyond this, the 16-bit sums of AVX2 saturate and results differ between CPUs
_MAX_WEIGHTS = 1_800_000_000  # an ONNX graph is one protobuf message, of at most 2 GB


def can_build(config: Mapping[str, Any], depth: int) -> bool:
    if config.get("model_type") not in ("llama", "qwen2") or config.get("hidden_act") != "silu":
        return False
    width, inner = config["hidden_size"], config["intermediate_size"]
    return (
        _rope(config).get("rope_type", "default") == "default"
        and not any(config.get(key) for key in ("rope_scaling", "quantization_config", "use_sliding_window"))
        and all(size % _BLOCK == 0 for size in (width, inner, _head_size(config)))
        and depth * width * (4 * width + 3 * inner) < _MAX_WEIGHTS
    )


def build(
    config: Mapping[str, Any], weight: Callable[[str], Floats | None], layers: Sequence[int], max_tokens: int
) -> bytes:
    """A graph from one prompt's embeddings (1, tokens, width) to its states after each of `layers`."""
    graph = _Graph(config, weight, max_tokens)
    states = ["embeddings"]
    for index in range(max(layers)):
        states.append(graph.block(states[-1], f"model.layers.{index}"))
    shape: list[int | str] = [1, "tokens", config["hidden_size"]]
    embeddings, *outputs = (
        helper.make_tensor_value_info(states[layer], TensorProto.FLOAT, shape) for layer in (0, *layers)
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "encoder", [embeddings], outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    return bytes(model.SerializeToString())


def rounded(weights: Floats) -> Floats:
    """What a linear layer's weights amount to in this graph."""
    weights8, scale = _to_int8(weights)
    return _turned((weights8 * scale).T)  # the turn is its own inverse


def _to_int8(weights: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Turned weights as (inputs, outputs), and each output's scale."""
    turned = _turned(weights).T
    scale = np.maximum(np.abs(turned).max(axis=0) / _WEIGHT_LIMIT, 1e-12)
    return np.rint(turned / scale).astype(np.int8), scale


def _turned(weights: Floats) -> Floats:
    turned: Floats = (weights.reshape(-1, _BLOCK) @ _HADAMARD).reshape(weights.shape)
    return turned


def _rope(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("rope_parameters") or {"rope_theta": config.get("rope_theta", 10_000)}


def _head_size(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


class _Graph:
    def __init__(
        self, config: Mapping[str, Any], weight: Callable[[str], Floats | None], max_tokens: int
    ) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._config, self._weight = config, weight
        head_size = _head_size(config)
        speeds = _rope(config)["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size)
        angles = np.outer(np.arange(max_tokens), speeds)
        self._rotary = [self.constant(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
        tokens = self.op("Cast", self.op("Shape", "embeddings", start=1, end=2), to=TensorProto.INT32)
        self._lengths = [self.op("Sub", tokens, np.ones(1, np.int32)), self.op("Squeeze", tokens)]

    def block(self, x: str, name: str) -> str:
        normed = self.norm(x, f"{name}.input_layernorm")
        attended = self.op(
            "GroupQueryAttention",
            self.linear(self.quantise(normed), *(f"{name}.self_attn.{part}_proj" for part in "qkv")),
            *[""] * 4,  # keys and values come packed with the queries, and there is no past
            *self._lengths,
            *self._rotary,
            outputs=3,
            domain="com.microsoft",
            num_heads=self._config["num_attention_heads"],
            kv_num_heads=self._config.get("num_key_value_heads") or self._config["num_attention_heads"],
            do_rotary=1,
        )
        x = self.op("Add", x, self.linear(self.quantise(attended), f"{name}.self_attn.o_proj"))
        normed8 = self.quantise(self.norm(x, f"{name}.post_attention_layernorm"))
        gate, up = (self.linear(normed8, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        inner = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.op("Add", x, self.linear(self.quantise(inner), f"{name}.mlp.down_proj"))

    def norm(self, x: str, name: str) -> str:
        scale = self.required(f"{name}.weight")
        return self.op("SimplifiedLayerNormalization", x, scale, epsilon=self._config["rms_norm_eps"])

    def quantise(self, x: str) -> tuple[str, str]:
        """8-bit values and a scale for each token, so that no token depends on another's size."""
        blocks = self.op("Reshape", x, np.array([-1, _BLOCK]))
        turned = self.op("Reshape", self.op("MatMul", blocks, _HADAMARD), self.op("Shape", x))
        peak = self.op("ReduceMax", self.op("Abs", turned), np.array([-1]))
        scale = self.op("Max", self.op("Div", peak, np.array(127, np.float32)), np.array(1e-12, np.float32))
        unit = self.op("Div", turned, scale)
        return self.op("QuantizeLinear", unit, np.array(1, np.float32), np.array(128, np.uint8)), scale

    def linear(self, quantised: tuple[str, str], *names: str) -> str:
        """The outputs of the named layers, side by side."""
        values, token_scale = quantised
        weights8, scale = _to_int8(np.concatenate([self.required(f"{name}.weight") for name in names]))
        operands = (values, weights8, np.array(1, np.float32), scale, np.array(128, np.uint8))
        y = self.op("Mul", self.op("MatMulIntegerToFloat", *operands, domain="com.microsoft"), token_scale)
        biases = [bias for name in names if (bias := self._weight(f"{name}.bias")) is not None]
        return self.op("Add", y, np.concatenate(biases)) if biases else y

    def required(self, name: str) -> Floats:
        if (weight := self._weight(name)) is None:
            raise ValueError(f"its weights have no {name}")
        return weight

    def constant(self, value: NDArray[Any]) -> str:
        self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, kind: str, *inputs: str | NDArray[Any], outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return the name of its first output."""
        operands = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        results = [f"{kind}{len(self.nodes)}.{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, operands, results, **attributes))
        return results[0]
