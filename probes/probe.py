"""A trained probe: text in, predictions out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from proberoute.probes.answers.checks import Checks
from proberoute.probes.answers.descriptor import Answer, describe
from proberoute.probes.answers.heads import AnswerHeads
from proberoute.probes.conversation import text_tokens
from proberoute.probes.encoder import Encoder
from proberoute.probes.engines.vllm import EncoderServer
from proberoute.probes.error_types import Sampling, TypeHeads
from proberoute.probes.errors import ProbeError
from proberoute.probes.familiarity import Familiarity
from proberoute.probes.hashing import exact_hashes, prompt_hashes
from proberoute.probes.heads import Linear, read_outputs
from proberoute.probes.instructions import InstructionHeads, InstructionReader, jobs_of, whole_texts
from proberoute.probes.names import Name
from proberoute.probes.ngrams import log_length
from proberoute.probes.prediction import Bools, Floats, Ints, Prediction
from proberoute.probes.skim import Skim
from proberoute.probes.spec import EncoderSpec


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TypeCard(_Record):
    name: str
    share: float
    auroc: float | None  # held out; None: no prompt had the type, or every one did


class HeadCard(_Record):
    name: Name
    labels: int
    accuracy: float = Field(ge=0, le=1)
    mean_output_tokens: float = Field(gt=0)
    max_output_tokens: float = Field(gt=0)
    measured_lengths: bool  # False: the table had no lengths, and the two above are assumed
    absurd_lengths: int = 0  # how many were too far beyond the rest to believe
    error_types: tuple[TypeCard, ...] = ()
    samples: Sampling | None = None  # its lengths are then the sum of all the samples


class SweepCell(_Record):
    """How well one layer and pooling predicted success, on prompts left out of the fit."""

    layer: int
    pooling: str
    penalty: float
    r_squared: float
    auroc: float | None  # None: no model was both right and wrong
    auroc_interval: tuple[float, float] | None = None


class Proof(_Record):
    """How strictly a promise must be tested on labels that the gateway made, and looks at again and again."""

    z: float = Field(gt=0)  # standard errors to clear, in place of 1.645
    heaviest_weight: float = Field(ge=1)  # how many answers one verdict may stand for


class ProbeCard(_Record):
    """What a probe reads, what it predicts, and how it was made."""

    encoder: EncoderSpec
    heads: tuple[HeadCard, ...] = Field(min_length=1)
    loss: Literal["squared", "logistic"]
    chosen: tuple[SweepCell, ...]
    sweep: tuple[SweepCell, ...]
    exact_weights: bool = False  # trained in fp32, not on the weights as the int8 engine rounds them
    builds_on_starter: bool = False
    stands_for_any_pair: bool = False  # the starter probe: it has never seen the user's models
    credits: tuple[str, ...] = ()
    proof: Proof | None = None  # None: its labels are looked at once, and all were graded

    @property
    def max_output_tokens(self) -> Floats:
        return np.array([head.max_output_tokens for head in self.heads])


@dataclass(frozen=True)
class HeldOut:
    """Each training prompt's prediction from heads that never saw it, beside what really happened."""

    hashes: Ints  # (prompts,), as are the next two
    input_tokens: Floats  # as the gateway estimates them
    familiar: Bools
    p_success: Floats  # (prompts, heads), as are the rest
    output_tokens: Floats
    score: Floats  # NaN where missing, as in the next two
    billed_input_tokens: Floats
    billed_output_tokens: Floats
    text_tokens: Floats | None = None  # (prompts,), of the scored text alone. None: the same as input_tokens
    # Where prompts with one text and different instructions share a fold. Otherwise folds take turns.
    text_hashes: Ints | None = None
    folds: Ints | None = None

    @property
    def prediction(self) -> Prediction:
        sizes = self.input_tokens if self.text_tokens is None else self.text_tokens
        p_success, output_tokens = self.p_success.astype(float), self.output_tokens.astype(float)
        return Prediction(p_success, output_tokens, self.familiar, sizes.astype(float))


@dataclass(frozen=True)
class Probe:
    card: ProbeCard
    linear: Linear
    familiarity: Familiarity
    held_out: HeldOut
    fingerprint: Floats | None = None  # the encoder's states for a known prompt; every saved probe has one
    server: EncoderServer | None = None  # None: the encoder runs in this process
    type_heads: TypeHeads | None = None
    answer_heads: AnswerHeads | None = None
    checks: Checks | None = None  # None: it makes no plans of several calls
    instruction_heads: InstructionHeads | None = None  # None: the instructions did not vary in training
    instruction_familiarity: Familiarity | None = None
    skim: Skim | None = None  # None: the encoder reads every token within its budget

    @property
    def heads(self) -> tuple[str, ...]:
        return tuple(head.name for head in self.card.heads)

    @cached_property
    def version(self) -> str:
        """A short name that changes whenever the predictions do."""
        parts = self.linear, self.answer_heads, self.checks
        biases = [part.bias.astype(np.float32).tobytes() for part in parts if part]
        return (
            exact_hashes([self.card.model_dump_json(exclude={"proof"}) + b"".join(biases).hex()])
            .tobytes()
            .hex()
        )

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.card.encoder, self.fingerprint, self.server, self.card.exact_weights)

    @cached_property
    def _instruction_reader(self) -> InstructionReader | None:
        if not self.instruction_heads:
            return None
        read = self.encoder.read  # a job is read once and remembered, so it is not skimmed
        return InstructionReader(
            self.instruction_heads, self.instruction_familiarity, lambda job: read([job])[0]
        )

    def hashes_of(self, texts: Sequence[str], instructions: Sequence[str] = ()) -> Ints:
        """As `held_out` knows its prompts."""
        return prompt_hashes(whole_texts(texts, jobs_of(instructions) if self.instruction_heads else None))

    def scored_text(self, text: str, instructions: str) -> str:
        return f"{instructions}\n\n{text}" if self.instruction_heads and instructions and text else text

    def predict(self, texts: Sequence[str], instructions: Sequence[str] = ()) -> Prediction:
        """Run the encoder, which loads on the first call, and the heads."""
        return self.predict_from_states(self.encoder.read(texts, self.skim), texts, instructions)

    def predict_from_states(
        self,
        states: Floats,
        texts: Sequence[str],
        instructions: Sequence[str] = (),
        reader: InstructionReader | None = None,
    ) -> Prediction:
        """The states are the texts'. `reader` replaces the one that runs the encoder on instructions."""
        if states.shape[1:] != self.linear.states.shape[:-1]:
            raise ProbeError(
                f"the probe's heads read states of shape {self.linear.states.shape[:-1]}, but "
                f"{self.card.encoder.model} gives {states.shape[1:]}; train the probe again"
            )
        outputs, log_lengths = self.linear(states, texts), np.array([log_length(text) for text in texts])
        familiar = self.familiarity.admits(self.familiarity.distances(states), log_lengths)
        if reader := reader or self._instruction_reader:
            added, is_known = reader.read(instructions or [""] * len(texts))
            outputs, familiar = outputs + added, familiar & is_known
        p_success, output_tokens = read_outputs(outputs, self.card.max_output_tokens)
        if self.type_heads and len(self.type_heads.sampled):
            p_success = self.type_heads.with_gains(p_success, self.type_heads.chances(states, texts))
        return Prediction(p_success, output_tokens, familiar, text_tokens(texts))

    def resting_on(self, rows: Bools) -> "Probe":
        """The probe, with only these of its held-out prompts to rest a promise on."""
        if heads := self.answer_heads:
            heads = replace(heads, score=heads.score[rows], p_whole=heads.p_whole[rows])
        arrays = {name: array[rows] for name, array in vars(self.held_out).items() if array is not None}
        checks = self.checks and self.checks.take(rows)
        return replace(self, held_out=HeldOut(**arrays), answer_heads=heads, checks=checks)

    @property
    def checked_heads(self) -> tuple[str, ...]:
        """The heads whose models' answers can be checked."""
        return tuple(compress(self.heads, self.answer_heads.covered)) if self.answer_heads else ()

    def check_answers(
        self, answers: Sequence[Answer], heads: Sequence[str], descriptors: Floats | None = None
    ) -> Floats:
        """The chance that each answer is right, given the head of the model that wrote it."""
        if not (self.answer_heads and set(heads) <= set(self.checked_heads)):
            raise ProbeError("the probe has no answer head for that model; train it with --answers")
        descriptors = describe(self.encoder, answers) if descriptors is None else descriptors
        return self.answer_heads.chances(descriptors, [self.heads.index(head) for head in heads])
