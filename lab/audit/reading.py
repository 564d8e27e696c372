"""The encoder on a prompt and its answer, laid out as in a chat. Its output goes in the feature cache."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from proberoute.lab.predict import states_of
from proberoute.probes.encoder import POOLINGS, Encoder
from proberoute.probes.prediction import Floats
from proberoute.probes.spec import EncoderSpec
from proberoute.probes.tokens import BudgetTokenizer

_LIKELIHOOD_LAYER = 0  # no block has this number, so the cache keeps the likelihood under it


def read_answers(spec: EncoderSpec, prompts: Sequence[str], answers: Sequence[str]) -> tuple[Floats, Floats]:
    """The states at each answer's last token, as (answers, layers, width), and its mean log-likelihood."""
    texts = [json.dumps(pair) for pair in zip(prompts, answers, strict=True)]
    states = states_of(_AnswerEncoder(spec), texts)[:, :, POOLINGS.index("last")]
    likelihood = states_of(_Likelihood(spec.model_copy(update={"layers": (_LIKELIHOOD_LAYER,)})), texts)
    return states, likelihood[:, 0, 0, 0].astype(float)


class _Exchange(list[int]):
    def __init__(self, before: Sequence[int], answer: Sequence[int]) -> None:
        super().__init__([*before, *answer])
        self.answer = len(answer)


class _AnswerTokenizer(BudgetTokenizer):
    def __init__(self, folder: Path, spec: EncoderSpec) -> None:
        super().__init__(folder, spec)
        self._between = spec.closing

    def encode(self, text: str, budget: int | None = None) -> _Exchange:
        prompt, answer = map(super().encode, json.loads(text), [budget] * 2)
        return _Exchange([*prompt, *self._between], answer)


class _AnswerEncoder(Encoder):
    """The template's closing tokens go before the answer, so the last token is the answer's own."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec.model_copy(update={"closing": ()}))
        self.tokenizer = _AnswerTokenizer(self.checkpoint.folder, spec)


class _Likelihood(_AnswerEncoder):
    """Runs all of the encoder's model. For its own answers, this is the likelihood that it gave them."""

    def encode(self, prompts: Sequence[list[int]]) -> Floats:
        means = np.array([self._mean_log_likelihood(tokens) for tokens in prompts], np.float16)
        return np.tile(means[:, None, None, None], (1, 1, len(POOLINGS), 1))

    def _mean_log_likelihood(self, tokens: list[int]) -> float:
        assert isinstance(tokens, _Exchange)
        ids = [*self.spec.opening, *tokens]
        logprobs = log_softmax(self.decoder.last_logits(ids[:-1], tokens.answer), axis=1)
        return float(logprobs[range(tokens.answer), ids[-tokens.answer :]].mean())
