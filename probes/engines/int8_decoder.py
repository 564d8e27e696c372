"""A whole Llama-style model in int8, on ONNX Runtime: tokens in, the next token's logits out.

Many texts advance in one pass. Their new tokens are packed end to end, with no padding, so the big matrix
products are shared. Only attention runs apart for each text, over its own keys and values. So the model is
cut into stages, each of which runs from one block's attention to the next's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto
from onnxruntime import InferenceSession

from proberoute.probes.checkpoint import Checkpoint
from proberoute.probes.engines.llama_graph import SIZES, Graph, usable_cores
from proberoute.probes.engines.llama_weights import Weights, head_size, key_heads
from proberoute.probes.prediction import Floats

_MAX_THREADS = 4  # every stage has its own, and writing waits on memory more than on cores
_SPARE_TOKENS = 128  # room that a cache gains beyond its need, so that it is seldom copied
_ATTENTION_INPUTS = dict.fromkeys(("qkv", "keys", "values"), TensorProto.FLOAT) | SIZES


@dataclass
class KeyValueCache:
    """What the model keeps of one text."""

    tokens: int = 0
    table: Floats | None = None  # (blocks, keys and values, heads, room for tokens, head size)
    attention: "_BoundAttention | None" = None

    def first(self, tokens: int) -> "KeyValueCache":
        """A cache for another text that starts alike. It has no room, so it is copied before it grows."""
        return KeyValueCache(tokens, None if self.table is None else self.table[:, :, :, :tokens])


class Int8Decoder:
    def __init__(self, checkpoint: Checkpoint, max_tokens: int) -> None:
        weights, threads = Weights(checkpoint), min(usable_cores(), _MAX_THREADS)
        self._config = checkpoint.config
        self._stages = [_stage(weights, at, threads) for at in range(self._config["num_hidden_layers"] + 1)]
        self._embeddings = weights.stored("model.embed_tokens.weight")
        graph = Graph(weights)
        outputs = graph.attention("qkv", "keys", "values", max_tokens)
        self._attention = graph.session(_ATTENTION_INPUTS, outputs, threads)

    def read(self, texts: Sequence[tuple[list[int], KeyValueCache]], last: int = 1) -> Floats:
        """Read more tokens of each text. Returns the logits after each one's `last` tokens, a row each."""
        ends = np.cumsum([len(ids) for ids, _ in texts])
        spans = [slice(end - len(ids), end) for (ids, _), end in zip(texts, ends, strict=True)]
        attentions = [self._make_room(cache, len(ids)) for ids, cache in texts]
        x = self._embeddings[[token for ids, _ in texts for token in ids]].astype(np.float32)
        attended = np.empty((len(x), self._config["num_attention_heads"] * head_size(self._config)), x.dtype)
        (output,) = self._stages[0].run(None, {"x": x})
        for block, stage in enumerate(self._stages[1:]):
            for attention, span in zip(attentions, spans, strict=True):
                attended[span] = attention.run(block, output[span])
            if stage is self._stages[-1]:  # nothing reads the other tokens' last states
                wanted = (ends[:, None] + np.arange(-last, 0)).ravel()
                x, attended = x[wanted], attended[wanted]
            output, x = stage.run(None, {"x": x, "attended": attended})
        logits: Floats = output
        return logits

    def last_logits(self, ids: list[int], last: int) -> Floats:
        return self.read([(ids, KeyValueCache())], last)

    def _make_room(self, cache: KeyValueCache, new_tokens: int) -> "_BoundAttention":
        old, total, config = cache.table, cache.tokens + new_tokens, self._config
        if cache.table is None or total > cache.table.shape[3]:
            shape = (
                config["num_hidden_layers"],
                2,
                key_heads(config),
                total + _SPARE_TOKENS,
                head_size(config),
            )
            cache.table, cache.attention = np.zeros(shape, np.float32), None
            if old is not None:
                cache.table[:, :, :, : cache.tokens] = old[:, :, :, : cache.tokens]
        if cache.attention is None or cache.attention.new_tokens != new_tokens:
            cache.attention = _BoundAttention(self._attention, config, cache.table, new_tokens)
        cache.attention.lengths[:], cache.tokens = (total - 1, total), total
        return cache.attention


class _BoundAttention:
    """One text's attention, tied to fixed arrays. Tying them anew for each token would triple its time."""

    def __init__(
        self, session: InferenceSession, config: Mapping[str, Any], table: Floats, new_tokens: int
    ) -> None:
        heads, size = config["num_attention_heads"], head_size(config)
        self.new_tokens, self.lengths = new_tokens, np.zeros(2, np.int32)
        self._qkv = np.empty((1, new_tokens, (heads + 2 * key_heads(config)) * size), np.float32)
        self._attended = np.empty((1, new_tokens, heads * size), np.float32)
        self._session, self._table, self._bindings = session, table, [session.io_binding() for _ in table]
        # The keys and values are both input and output, so the new ones are added in place.
        for binding, (keys, values) in zip(self._bindings, table[:, :, None], strict=True):
            inputs = (self._qkv, keys, values, self.lengths[:1], self.lengths[1:])
            for name, array in zip(_ATTENTION_INPUTS, inputs, strict=True):
                binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            for output, array in zip(session.get_outputs(), (self._attended, keys, values), strict=True):
                binding.bind_output(output.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run(self, block: int, qkv: Floats) -> Floats:
        self._qkv[0] = qkv
        self._session.run_with_iobinding(self._bindings[block])
        return self._attended


def _stage(weights: Weights, block: int, threads: int) -> InferenceSession:
    """Up to `block`'s attention, or up to the logits when there is no such block."""
    graph, inputs = Graph(weights, round_finely=True), {"x": TensorProto.FLOAT}
    if block == 0:
        return graph.session(inputs, [graph.before_attention("x", 0)], threads)
    x = graph.after_attention("x", "attended", block - 1)
    is_last = block == weights.config["num_hidden_layers"]
    output = graph.logits(x) if is_last else graph.before_attention(x, block)
    return graph.session(inputs | {"attended": TensorProto.FLOAT}, [output, x], threads)
