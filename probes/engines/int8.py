"""The fast engine for CPUs: the first blocks of a Llama-style model in int8, on ONNX Runtime."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from onnx import TensorProto
from onnxruntime import InferenceSession

from proberoute.probes.checkpoint import Checkpoint
from proberoute.probes.engines.llama_graph import SIZES, Graph, usable_cores
from proberoute.probes.engines.llama_weights import Weights, block_weights, head_size, key_heads
from proberoute.probes.prediction import Floats
from proberoute.probes.spec import EncoderSpec

_MAX_THREADS_A_PROMPT = 8  # one prompt's matrices are too small to keep more busy
_WEIGHTS_A_SESSION = 25_000_000  # each session must wake its threads, but a large one is costly to build
# Probes that read different layers of one model share its blocks, for as long as any of them is in use.
_LOADED: WeakValueDictionary[object, Any] = WeakValueDictionary()


class _Read(NamedTuple):
    """Tokens that have been through the blocks."""

    ids: list[int]
    states: Floats  # (layers, tokens, width)
    caches: list[list[Floats]]  # for each session, its blocks' keys and values in turn


class Int8Engine:
    exact_weights = False

    def __init__(self, checkpoint: Checkpoint, spec: EncoderSpec) -> None:
        weights, cores, config = Weights(checkpoint), usable_cores(), checkpoint.config
        files = tuple(
            (path, path.stat().st_mtime_ns, path.stat().st_size) for path in checkpoint.weight_files
        )

        def shared(make: Callable[..., Any], *arguments: object) -> Any:
            key = files, repr(config), *arguments
            if (part := _LOADED.get(key)) is None:
                part = _LOADED[key] = make(weights, *arguments)
            return part

        together = max(1, _WEIGHTS_A_SESSION // block_weights(config))
        groups = [range(spec.depth)[at : at + together] for at in range(0, spec.depth, together)]
        self._layers = spec.layers
        self._embeddings: Floats = shared(Weights.stored, "model.embed_tokens.weight")
        self._on_all_cores, self._on_one_core = (
            [shared(_session, blocks, spec.max_tokens, threads) for blocks in groups]
            for threads in (min(cores, _MAX_THREADS_A_PROMPT), 1)
        )
        self._pool = ThreadPoolExecutor(cores, thread_name_prefix="encoder")
        no_keys = np.zeros((1, key_heads(config), 0, head_size(config)), np.float32)
        no_states = np.zeros((len(spec.layers), 0, config["hidden_size"]), np.float32)
        self._nothing = _Read([], no_states, [[no_keys] * 2 * len(blocks) for blocks in groups])
        # Every prompt opens with the same tokens of the template, so those are read once.
        self._opening = self._read_on(self._on_one_core, self._nothing, list(spec.opening))

    def run(self, batch: Sequence[list[int]]) -> list[Floats]:
        if len(batch) == 1:
            return [self._run_one(self._on_all_cores, batch[0])]
        # One prompt already fills a core's multipliers, so a batch is spread over cores, not padded.
        return list(self._pool.map(partial(self._run_one, self._on_one_core), batch))

    def _run_one(self, sessions: list[InferenceSession], ids: list[int]) -> Floats:
        known = self._opening if ids[: len(self._opening.ids)] == self._opening.ids else self._nothing
        return self._read_on(sessions, known, ids).states

    def _read_on(self, sessions: list[InferenceSession], known: _Read, ids: list[int]) -> _Read:
        """All of `ids`, which start with the `known` ones."""
        if len(ids) == len(known.ids):
            return known
        sizes = {"last": np.array([len(ids) - 1], np.int32), "total": np.array(len(ids), np.int32)}
        states, caches = [self._embeddings[ids[len(known.ids) :]].astype(np.float32)], []
        for session, cache in zip(sessions, known.caches, strict=True):
            inputs = {f"cache{at}": array for at, array in enumerate(cache)} | sizes | {"x": states[-1]}
            outputs = session.run(None, inputs)
            states += outputs[: -len(cache)]
            caches.append(outputs[-len(cache) :])
        return _Read(ids, np.hstack([known.states, [states[layer] for layer in self._layers]]), caches)


def _session(weights: Weights, blocks: range, max_tokens: int, threads: int) -> InferenceSession:
    """Gives each block's output, and then their keys and values."""
    graph, names = Graph(weights), [f"cache{at}" for at in range(2 * len(blocks))]
    states, cache = ["x"], []
    for block, keys, values in zip(blocks, names[::2], names[1::2], strict=True):
        output, *grown = graph.block(states[-1], block, keys, values, max_tokens)
        states.append(output)
        cache += grown
    return graph.session(dict.fromkeys(["x", *names], TensorProto.FLOAT) | SIZES, states[1:] + cache, threads)
