"""Prompts in, pooled hidden states out."""

import os
import shutil
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from proberoute.probes.checkpoint import find_checkpoint
from proberoute.probes.errors import EncoderError
from proberoute.probes.prediction import Floats
from proberoute.probes.spec import EncoderSpec
from proberoute.probes.tokens import BudgetTokenizer

# The mean over the prompt, the template token that ends it, and the last one before the answer.
POOLINGS = ("mean", "end", "last")
_BATCH = 32


class Engine(Protocol):
    def run(self, batch: Sequence[list[int]]) -> list[Floats]:
        """Each prompt's hidden states, as (layers, tokens, width)."""


class Encoder:
    def __init__(self, spec: EncoderSpec) -> None:
        self.spec = spec
        self.checkpoint = find_checkpoint(spec.model, spec.revision)

    @cached_property
    def tokenizer(self) -> BudgetTokenizer:
        try:
            return BudgetTokenizer(self.checkpoint.folder, self.spec)
        except Exception as error:  # tokenizers raises plain Exception
            raise EncoderError(f"cannot load the tokenizer of {self.spec.model}: {error}") from error

    @cached_property
    def engine(self) -> Engine:
        """The fastest engine that runs this model here."""
        from proberoute.probes.engines import int8, llama_graph

        device = _device()
        try:
            if device == "cpu" and llama_graph.can_build(self.checkpoint.config, self.spec.depth):
                return int8.Int8Engine(self.checkpoint, self.spec)
            from proberoute.probes.engines.fp32 import Fp32Engine

            return Fp32Engine(self.checkpoint, self.spec, device)
        except Exception as error:  # each library has its own errors for a damaged or unfit model
            raise EncoderError(
                f"cannot load {self.spec.model} as the encoder on {device}: {error}"
            ) from error

    def encode(self, prompts: Sequence[list[int]]) -> Floats:
        """Pooled states of tokenised prompts, as (prompts, layers, poolings, width)."""
        by_length = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))  # little padding
        pooled: dict[int, Floats] = {}
        for start in range(0, len(prompts), _BATCH):
            rows = by_length[start : start + _BATCH]
            batch = [[*self.spec.opening, *prompts[row], *self.spec.closing] for row in rows]
            pooled.update(zip(rows, map(self._pool, self.engine.run(batch)), strict=True))
        return np.stack([pooled[row] for row in range(len(prompts))])

    def _pool(self, states: Floats) -> Floats:
        start, last = len(self.spec.opening), states.shape[1] - 1
        end = min(last + 1 - len(self.spec.closing), last)
        # Each token is scaled to unit RMS first: a few have norms a hundred times the others'.
        scales = (np.einsum("ltw,ltw->lt", states, states) / states.shape[-1] + 1e-12) ** -0.5
        weights = np.zeros((len(POOLINGS), last + 1), np.float32)
        weights[0, start:end] = 1 / max(end - start, 1)
        weights[1, end] = weights[2, last] = 1
        # Half precision is what the feature cache keeps, so serving sees exactly what training saw.
        pooled: Floats = np.einsum("lpt,ltw->lpw", weights * scales[:, None], states).astype(np.float16)
        return pooled


def _device() -> str:
    if asked := os.environ.get("PROBEROUTE_DEVICE"):
        return asked
    # Importing torch takes seconds and hundreds of megabytes, so first look for a GPU's driver.
    if shutil.which("nvidia-smi"):
        import torch

        if torch.cuda.is_available():
            return "cuda"
    return "cpu"
