"""Prompts in, pooled hidden states out."""

import logging
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from time import monotonic
from typing import Protocol

import numpy as np

from proberoute.probes.checkpoint import Checkpoint, find_checkpoint, find_tokenizer
from proberoute.probes.engines import INSTALL_TORCH, has_torch, require_torch
from proberoute.probes.engines.llama_weights import runs_in_int8
from proberoute.probes.engines.vllm import EncoderServer, VllmEngine
from proberoute.probes.errors import EncoderError
from proberoute.probes.fingerprint import KNOWN_PROMPT, MIN_AGREEMENT, agreement
from proberoute.probes.prediction import Floats
from proberoute.probes.skim import Skim
from proberoute.probes.spec import EncoderSpec
from proberoute.probes.tokens import BudgetTokenizer

# The mean over the prompt, the template token that ends it, and the last one before the answer.
POOLINGS = ("mean", "end", "last")
_BATCH = 32
_SERVER_TRUSTED_FOR_S = 60  # behind a load balancer, a model can be swapped with no request failing


class Engine(Protocol):
    exact_weights: bool  # False: rounded as the int8 engine rounds them

    def run(self, batch: Sequence[list[int]]) -> list[Floats]:
        """Each prompt's hidden states, as (layers, tokens, width)."""


class Decoder(Protocol):
    def last_logits(self, ids: list[int], last: int) -> Floats:
        """The logits after each of the `last` tokens."""


class Encoder:
    """Runs here, or on `server`. Given a probe's `fingerprint`, it refuses to give any other states."""

    def __init__(
        self,
        spec: EncoderSpec,
        fingerprint: Floats | None = None,
        server: EncoderServer | None = None,
        exact_weights: bool = False,
    ) -> None:
        self.spec, self.server, self._exact_weights = spec, server, exact_weights
        self._fingerprint, self._trusted_until = fingerprint, -math.inf
        self._folder = find_tokenizer(spec.model, spec.revision) if server else self.checkpoint.folder

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return find_checkpoint(self.spec.model, self.spec.revision)

    @cached_property
    def tokenizer(self) -> BudgetTokenizer:
        try:
            return BudgetTokenizer(self._folder, self.spec)
        except Exception as error:  # tokenizers raises plain Exception
            raise EncoderError(f"cannot load the tokenizer of {self.spec.model}: {error}") from error

    @cached_property
    def engine(self) -> Engine:
        if self.server is None:
            return self.local_engine(_device())
        if self._fingerprint is None:
            raise EncoderError(f"there is no fingerprint to check the encoder at {self.server} against")
        return VllmEngine(self.server, len(self.spec.layers), self._fingerprint.shape[-1])

    def local_engine(self, device: str) -> Engine:
        """The fastest engine that runs this model on `device`."""
        with self._loading(device) as in_int8:
            if in_int8 and device == "cpu":
                from proberoute.probes.engines.int8 import Int8Engine

                return Int8Engine(self.checkpoint, self.spec)
            from proberoute.probes.engines.fp32 import Fp32Engine

            return Fp32Engine(self.checkpoint, self.spec, device, like_int8=in_int8)

    @cached_property
    def decoder(self) -> Decoder:
        """All of the encoder's model, up to its logits."""
        with self._loading(device := _device()) as in_int8:
            if in_int8 and device == "cpu":
                from proberoute.probes.engines.int8_decoder import Int8Decoder

                return Int8Decoder(self.checkpoint, self.spec.max_tokens)
            from proberoute.probes.engines.fp32 import Fp32Decoder

            return Fp32Decoder(self.checkpoint, device)

    @contextmanager
    def _loading(self, device: str) -> Iterator[bool]:
        """Yields whether the weights are to be rounded, and makes any failure one clear error."""
        try:
            in_int8 = runs_in_int8(self.checkpoint.config) and not self._exact_weights
            if not (in_int8 and device == "cpu"):
                require_torch("that device" if in_int8 else "this model")
            yield in_int8
        except Exception as error:  # each library has its own errors for a damaged or unfit model
            raise EncoderError(
                f"cannot load {self.spec.model} as the encoder on {device}: {error}"
            ) from error

    def tokens(self, text: str, skim: Skim | None = None) -> list[int]:
        return skim.tokens(text, self.tokenizer) if skim else self.tokenizer.encode(text)

    def read(self, texts: Sequence[str], skim: Skim | None = None) -> Floats:
        return self.encode([self.tokens(text, skim) for text in texts])

    def encode(self, prompts: Sequence[list[int]]) -> Floats:
        """Pooled states of tokenised prompts, as (prompts, layers, poolings, width)."""
        by_length = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))  # little padding
        pooled: dict[int, Floats] = {}
        for start in range(0, len(prompts), _BATCH):
            rows = by_length[start : start + _BATCH]
            states = self.token_states([self._in_template(prompts[row]) for row in rows])
            pooled.update(zip(rows, map(self._pool, states), strict=True))
        return np.stack([pooled[row] for row in range(len(prompts))])

    def token_states(self, batch: Sequence[list[int]]) -> list[Floats]:
        """Each input's states, as (layers, tokens, width). No template is added."""
        self._check()
        try:
            return self.engine.run(batch)
        except EncoderError:
            self._trusted_until = -math.inf  # the server may come back with another model
            raise

    def known_states(self) -> Floats:
        """This encoder's fingerprint: one prompt's states, as (layers, poolings, width)."""
        states: Floats = self.read([KNOWN_PROMPT])[0]
        return states

    def _check(self) -> None:
        if self._fingerprint is None or monotonic() < self._trusted_until:
            return
        states = self._pool(self.engine.run([self._in_template(self.tokenizer.encode(KNOWN_PROMPT))])[0])
        if not (cosine := agreement(states, self._fingerprint)) >= MIN_AGREEMENT:
            where, fix = (
                (
                    f"at {self.server}",
                    "serve what `proberoute export encoder` writes for the same probe, or depth",
                )
                if self.server
                else (f"in {self._folder}", "put the right files back, or train again")
            )
            raise EncoderError(
                f"the encoder {where} does not give {self.spec.label}: a known prompt's states have a "
                f"cosine of {cosine:.3f} with the right ones, and {MIN_AGREEMENT} is needed; {fix}"
            )
        self._trusted_until = monotonic() + (_SERVER_TRUSTED_FOR_S if self.server else math.inf)

    def _in_template(self, prompt: list[int]) -> list[int]:
        return [*self.spec.opening, *prompt, *self.spec.closing]

    def _pool(self, states: Floats) -> Floats:
        start, last = len(self.spec.opening), states.shape[1] - 1
        end = min(last + 1 - len(self.spec.closing), last)
        scales = unit_scales(states)
        weights = np.zeros((len(POOLINGS), last + 1), np.float32)
        weights[0, start:end] = 1 / max(end - start, 1)
        weights[1, end] = weights[2, last] = 1
        # Half precision is what the feature cache keeps, so serving sees exactly what training saw.
        pooled: Floats = np.einsum("lpt,ltw->lpw", weights * scales[:, None], states).astype(np.float16)
        return pooled


def unit_scales(states: Floats) -> Floats:
    """What scales each token to unit RMS, as (layers, tokens). A few are a hundred times the others' size."""
    scales: Floats = (np.einsum("ltw,ltw->lt", states, states) / states.shape[-1] + 1e-12) ** -0.5
    return scales


def _device() -> str:
    if asked := os.environ.get("PROBEROUTE_DEVICE"):
        return asked
    # Importing torch takes seconds and hundreds of megabytes, so first look for a GPU's driver.
    if not shutil.which("nvidia-smi"):
        return "cpu"
    if not has_torch():
        logging.getLogger(__name__).warning("the encoder runs on the CPU; for the GPU, %s", INSTALL_TORCH)
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
