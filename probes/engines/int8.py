"""The fast engine for CPUs: the first blocks of a Llama-style model in int8, on ONNX Runtime."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx import TensorProto
from onnxruntime import InferenceSession

from proberoute.probes.checkpoint import Checkpoint
from proberoute.probes.engines.llama_graph import Graph, usable_cores
from proberoute.probes.engines.llama_weights import Weights
from proberoute.probes.prediction import Floats
from proberoute.probes.spec import EncoderSpec

_MAX_THREADS_A_PROMPT = 8  # one prompt's matrices are too small to keep more busy
# Probes that read different layers of one model share its blocks, for as long as any of them is in use.
_LOADED: WeakValueDictionary[object, Any] = WeakValueDictionary()


class Int8Engine:
    exact_weights = False

    def __init__(self, checkpoint: Checkpoint, spec: EncoderSpec) -> None:
        weights, cores = Weights(checkpoint), usable_cores()
        files = tuple(
            (path, path.stat().st_mtime_ns, path.stat().st_size) for path in checkpoint.weight_files
        )

        def session(block: int, threads: int) -> InferenceSession:
            graph = Graph(weights)
            attended = graph.attention(graph.before_attention("x", block), spec.max_tokens)
            outputs = [graph.after_attention("x", attended, block)]
            return graph.session({"x": TensorProto.FLOAT}, outputs, threads)

        def shared(make: Callable[..., Any], *arguments: object) -> Any:
            key = files, repr(checkpoint.config), spec.max_tokens, *arguments
            if (part := _LOADED.get(key)) is None:
                part = _LOADED[key] = make(*arguments)
            return part

        self._layers = spec.layers
        self._embeddings: Floats = shared(weights.stored, "model.embed_tokens.weight")
        self._on_all_cores, self._on_one_core = (
            [shared(session, block, threads) for block in range(spec.depth)]
            for threads in (min(cores, _MAX_THREADS_A_PROMPT), 1)
        )
        self._pool = ThreadPoolExecutor(cores, thread_name_prefix="encoder")

    def run(self, batch: Sequence[list[int]]) -> list[Floats]:
        if len(batch) == 1:
            return [self._run_one(self._on_all_cores, batch[0])]
        # One prompt already fills a core's multipliers, so a batch is spread over cores, not padded.
        return list(self._pool.map(partial(self._run_one, self._on_one_core), batch))

    def _run_one(self, blocks: list[InferenceSession], ids: list[int]) -> Floats:
        states = [self._embeddings[ids].astype(np.float32)]
        for block in blocks:
            states += block.run(None, {"x": states[-1]})
        return np.stack([states[layer] for layer in self._layers])
