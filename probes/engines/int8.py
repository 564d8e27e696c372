"""The fast engine for CPUs: the first blocks of a Llama-style model in int8, on ONNX Runtime."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from onnx import TensorProto
from onnxruntime import InferenceSession

from proberoute.probes.checkpoint import Checkpoint
from proberoute.probes.engines.llama_graph import Graph, usable_cores
from proberoute.probes.engines.llama_weights import Weights
from proberoute.probes.prediction import Floats
from proberoute.probes.spec import EncoderSpec

_MAX_THREADS_A_PROMPT = 8  # one prompt's matrices are too small to keep more busy


class Int8Engine:
    exact_weights = False

    def __init__(self, checkpoint: Checkpoint, spec: EncoderSpec) -> None:
        weights, cores = Weights(checkpoint), usable_cores()
        self._layers = spec.layers
        self._embeddings = weights.stored("model.embed_tokens.weight")
        self._on_all_cores: list[InferenceSession] = []  # a session for each block
        self._on_one_core: list[InferenceSession] = []
        for block in range(spec.depth):
            graph = Graph(weights)
            attended = graph.attention(graph.before_attention("x", block), spec.max_tokens)
            session = partial(
                graph.session, {"x": TensorProto.FLOAT}, [graph.after_attention("x", attended, block)]
            )
            self._on_all_cores.append(session(min(cores, _MAX_THREADS_A_PROMPT)))
            self._on_one_core.append(session(1) if cores > 1 else self._on_all_cores[-1])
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
