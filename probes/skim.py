"""Choose the few tokens of a prompt that the encoder reads. Its time grows with every token."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from proberoute.probes.prediction import Bools, Ints
from proberoute.probes.tokens import BudgetTokenizer

_START, _MIDDLE, _END = 12, 24, 12
_FURTHEST = 2048  # tokens that are searched for a prompt's own words
_RUN = 8  # tokens in a row that many prompts must share to be boilerplate
_COMMON_SHARE, _FEWEST_PROMPTS = 0.02, 10
_BUCKETS = 1 << 18  # so few that a run's bucket does not give its tokens away
_MIX = np.cumprod(np.full(_RUN, 0x9E3779B97F4A7C15, np.uint64))


@dataclass(frozen=True)
class Skim:
    """Of a longer prompt, the start, the end, and the rarest tokens between them, less any boilerplate.

    The ends show what kind of task it is, and the rare tokens its subject. Without its boilerplate, a
    prompt in a template is read by its own words.
    """

    sizes: Ints  # how many tokens are kept of the start, the middle and the end
    boilerplate: Ints  # the buckets of the runs of tokens that many training prompts had

    @classmethod
    def of(cls, texts: Sequence[str], tokenizer: BudgetTokenizer) -> Self:
        sizes, prompts = np.array([_START, _MIDDLE, _END]), [*map(tokenizer.encode, texts)]
        fewest = max(_FEWEST_PROMPTS, _COMMON_SHARE * len(texts))
        first = cls(sizes, _common_buckets((ids for ids in prompts if len(ids) > sizes.sum()), fewest))
        further = (
            tokenizer.encode(text, _FURTHEST)
            for text, ids in zip(texts, prompts, strict=True)
            if first._is_hidden(first._own(ids), ids, tokenizer.budget)
        )
        return cls(sizes, np.union1d(first.boilerplate, _common_buckets(further, fewest)))

    def tokens(self, text: str, tokenizer: BudgetTokenizer) -> list[int]:
        ids = tokenizer.encode(text)
        if self._is_hidden(own := self._own(ids), ids, tokenizer.budget):
            own = self._own(tokenizer.encode(text, _FURTHEST))
        return self.shortened(own or ids)

    def shortened(self, own: list[int]) -> list[int]:
        start, middle, end = self.sizes.tolist()
        if len(own) <= start + middle + end:
            return own
        seen, ranks = {*own[:start], *own[-end:]}, []
        for at, token in enumerate(own[start:-end], start):
            # A vocabulary lists common tokens first, so a high id is a rare token. Repeats come last.
            ranks.append((token in seen, -token, at))
            seen.add(token)
        rarest = sorted(at for *_, at in sorted(ranks)[:middle])
        return [*own[:start], *(own[at] for at in rarest), *own[-end:]]

    def _own(self, ids: list[int]) -> list[int]:
        """Without the boilerplate, unless the prompt is short enough to read whole."""
        if len(ids) <= self.sizes.sum():
            return ids
        opens_a_run = self._is_boilerplate[_run_hashes(np.array(ids)) % _BUCKETS]
        in_runs = np.convolve(opens_a_run, np.ones(_RUN)).tolist()
        return [token for token, runs in zip(ids, in_runs, strict=True) if not runs]

    def _is_hidden(self, own: list[int], ids: list[int], budget: int) -> bool:
        """Whether a long template fills both ends, so that the prompt's own words lie between them."""
        return len(ids) == budget and len(own) < self.sizes.sum() < budget

    @cached_property
    def _is_boilerplate(self) -> Bools:
        return np.bincount(self.boilerplate, minlength=_BUCKETS).astype(bool)


def _common_buckets(prompts: Iterable[list[int]], fewest: float) -> Ints:
    runs = [np.unique(_run_hashes(np.array(ids))) for ids in prompts]
    hashes, counts = np.unique(np.concatenate([np.zeros(0, int), *runs]), return_counts=True)
    buckets: Ints = np.unique(hashes[counts >= fewest] % _BUCKETS)
    return buckets


def _run_hashes(tokens: Ints) -> Ints:
    hashes: Ints = (np.correlate(tokens.astype(np.uint64), _MIX) >> 24).astype(np.int64)
    return hashes
