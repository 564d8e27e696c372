"""Pieces of a Llama-style model as int8 ONNX graphs, built straight from its weights.

Building a block takes a few hundredths of a second and needs no torch, which keeps the install small.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from proberoute.probes.engines.llama_weights import (
    HADAMARD,
    TURNED_TOGETHER,
    Weights,
    head_size,
    key_heads,
    rotary_speeds,
    to_int8,
)

Quantised = tuple[str, str]  # 8-bit values, and each token's scale
_ZERO = np.array(128, np.uint8)
SIZES = dict.fromkeys(("last", "total"), TensorProto.INT32)  # the last token's place, and the number of all


class Graph:
    """Each method adds nodes and returns the name of their result, which is (tokens, channels)."""

    def __init__(self, weights: Weights, round_finely: bool = False) -> None:
        self._weights, self._config, self._round_finely = weights, weights.config, round_finely
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def before_attention(self, x: str, block: int) -> str:
        """Queries, keys and values, side by side."""
        name = f"model.layers.{block}"
        normed = self._quantise(self._norm(x, f"{name}.input_layernorm"), self._config["hidden_size"])
        return self._linear(normed, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))

    def block(self, x: str, block: int, keys: str, values: str, max_tokens: int) -> list[str]:
        """A whole block, given the earlier tokens' keys and values. Gives its output, and all of those."""
        first_axis = np.array([0])
        qkv = self._op("Unsqueeze", self.before_attention(x, block), first_axis)
        attended, *cache = self.attention(qkv, keys, values, max_tokens)
        return [self.after_attention(x, self._op("Squeeze", attended, first_axis), block), *cache]

    def attention(self, qkv: str, keys: str, values: str, max_tokens: int) -> list[str]:
        """Over the newest of `total` tokens, as a batch of one. Gives the result, and all keys and values."""
        angles = np.outer(np.arange(max_tokens), rotary_speeds(self._config))
        self._op(
            "GroupQueryAttention",
            *(qkv, "", ""),  # the new keys and values come packed with the queries
            *(keys, values, *SIZES),
            *(wave(angles).astype(np.float32) for wave in (np.cos, np.sin)),
            outputs=3,
            domain="com.microsoft",
            num_heads=self._config["num_attention_heads"],
            kv_num_heads=key_heads(self._config),
            do_rotary=1,
        )
        return list(self._nodes[-1].output)

    def after_attention(self, x: str, attended: str, block: int) -> str:
        """The block's output."""
        name, config = f"model.layers.{block}", self._config
        attended8 = self._quantise(attended, config["num_attention_heads"] * head_size(config))
        x = self._op("Add", x, self._linear(attended8, f"{name}.self_attn.o_proj"))
        normed = self._quantise(self._norm(x, f"{name}.post_attention_layernorm"), config["hidden_size"])
        gate, up = (self._linear(normed, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        inner = self._op("Mul", self._op("Mul", gate, self._op("Sigmoid", gate)), up)
        inner8 = self._quantise(inner, config["intermediate_size"])
        return self._op("Add", x, self._linear(inner8, f"{name}.mlp.down_proj"))

    def logits(self, x: str) -> str:
        head = "model.embed_tokens" if self._config.get("tie_word_embeddings") else "model.lm_head"
        return self._linear(self._quantise(self._norm(x, "model.norm"), self._config["hidden_size"]), head)

    def session(
        self, inputs: Mapping[str, int], outputs: list[str], threads: int
    ) -> onnxruntime.InferenceSession:
        """Ready to run. `inputs` gives each one's element type."""
        graph = helper.make_graph(
            self._nodes,
            "llama",
            [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs.items()],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            self._constants,
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = False  # it would keep a memory plan for every prompt length
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads sleep
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        session.disable_fallback()
        session._model_bytes = None  # a second copy of the weights, kept only for that fallback
        return session

    def _norm(self, x: str, name: str) -> str:
        scale = self._weights[f"{name}.weight"]
        return self._op("SimplifiedLayerNormalization", x, scale, epsilon=self._config["rms_norm_eps"])

    def _quantise(self, x: str, channels: int) -> Quantised:
        """Each token has its own scale, so that none depends on another's size."""
        turned = self._op("MatMul", self._op("Reshape", x, np.array([-1, TURNED_TOGETHER])), HADAMARD)
        turned = self._op("Reshape", turned, np.array([-1, channels]))
        peak = self._op("ReduceMax", self._op("Abs", turned), np.array([-1]))
        scale = self._op("Max", self._op("Div", peak, np.array(127, np.float32)), np.array(1e-12, np.float32))
        scales = self._op("Reshape", scale, np.array([-1]))
        zeros = self._op("Expand", _ZERO, self._op("Shape", scales))
        return self._op("QuantizeLinear", turned, scales, zeros, axis=0), scale

    def _linear(self, x: Quantised, *names: str) -> str:
        """The outputs of the named layers, side by side."""
        values, token_scale = x
        weights = np.concatenate([self._weights[f"{name}.weight"] for name in names])
        weights8, scale = to_int8(weights, self._round_finely)
        operands = (values, weights8.T, np.array(1, np.float32), scale, _ZERO)
        y = self._op("Mul", self._op("MatMulIntegerToFloat", *operands, domain="com.microsoft"), token_scale)
        biases = [self._weights[f"{name}.bias"] for name in names if f"{name}.bias" in self._weights.names]
        return self._op("Add", y, np.concatenate(biases)) if biases else y

    def _op(self, kind: str, *inputs: str | NDArray[Any], outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return the name of its first output."""
        operands = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        results = [f"{kind}{len(self._nodes)}.{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(kind, operands, results, **attributes))
        return results[0]

    def _constant(self, value: NDArray[Any]) -> str:
        self._constants.append(numpy_helper.from_array(value, f"constant{len(self._constants)}"))
        return self._constants[-1].name


def usable_cores() -> int:
    """What OMP_NUM_THREADS asks for, as torch would take it, or else the cores we may run on."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# One pool of working memory for all sessions. Otherwise each block would keep its own.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1}),  # grow by what is asked, not by doubling
)
