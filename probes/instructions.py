"""What a probe reads in a request's instructions: which job they set, and whether it has seen that job."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached

from proberoute.probes.familiarity import Familiarity
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.heads import Linear
from proberoute.probes.ngrams import BUCKETS, log_length
from proberoute.probes.prediction import Bools, Floats, Ints

_CACHE_ENTRIES = 2000
_LONGEST_STAMP = 7  # words, in a sentence that only tells the date or who is asking

_SENTENCE_END = re.compile(r"[.!?](?<! \d\.)(?<! \d\d\.)(?<!\b[DM]r\.)(?<!\bMs\.)\s|\n|。")
_DATE_OR_ID = re.compile(
    r"\b(?:[^\W\d]{2,10}, |[A-Z][a-z]{2,5}day )?"  # a weekday
    r"(?:\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?:T[\d:.+Z-]{4,25})?"
    r"|(?:\d\d?(?:\.|[a-z]{2})? (?:de |of )?[^\W\d]{3,10}"
    r"|[A-Z][a-z]{2,8}\.? \d\d?(?:[a-z]{2})?),? (?:de )?\d{4})\b"
    r"|\d{4}[年년] ?\d\d?[月월] ?\d\d?[日일]"
    r"|\b\d\d?:\d\d(?::\d\d)?(?: ?[AaPp][Mm]\b)?(?: [A-Z]{3,4}\b)?"
    r"|\b(?=[a-f-]{0,36}\d)[\da-f-]{8,64}\b"
)
_NAME = r"[A-ZÀ-Þ][\w'’-]{0,30}(?: [A-ZÀ-Þ][\w'’-]{0,30}){0,3}"
# Where these words miss a name, the instructions are new, so a miss costs money and never quality.
_PERSON = r"user(?:name)?|customer|client|nutzer|benutzer|kunde|usuario|cliente|utilisateur|用户|ユーザー"
_MEETS = r"name|talking|speaking|chatting|helping|assisting|logged in|signed in"
_USERS_NAME = re.compile(
    rf"(\b(?i:{_PERSON}|{_MEETS})(?:['’]s)?(?: (?:name|id|is|to|with|as|named|heißt|ist|es|est)){{0,3}}:? )"
    rf"(?<![Nn]ame ){_NAME}|(\b(?i:{_PERSON})(?:[ _](?i:name|id))? ?[:=：] ?)[\w.@+-]{{1,60}}$"
)
_STAMP_CUE = re.compile(
    rf"{_PERSON}|{_MEETS}|today|date|time|it is|now|session|heute|datum|hoy|fecha|hui|今|日期"
)
_DIGIT = re.compile("[0-9]")
_PROPER_NOUNS = re.compile(r"(?<=[^\n] )[A-ZÀ-Þ][a-zß-ɏ'’][\w'’-]*(?: [A-ZÀ-Þ][\w'’-]*)*")


def job_of(instructions: str) -> str:
    """The instructions, a sentence a line, less what changes while the job stays: dates, ids and names."""
    return "\n".join(filter(None, map(_without_stamps, _SENTENCE_END.split(instructions))))


def jobs_of(instructions: Sequence[str]) -> list[str]:
    jobs = {each: job_of(each) for each in set(instructions)}
    return [jobs[each] for each in instructions]


def whole_texts(texts: Sequence[str], jobs: Sequence[str] | None) -> list[str]:
    """Each text after its job. The hash of this tells one prompt from another."""
    return [
        f"{job}\n\0\n{text}" if job else text for text, job in zip(texts, jobs or repeat(""), strict=False)
    ]


def template_of(job: str) -> str:
    """The job with a blank for each proper noun."""
    return _PROPER_NOUNS.sub("_", job)


def sentence_buckets(job: str) -> Ints:
    """The encoder and the n-grams read only the ends of a long job. These see its middle too."""
    return np.unique(np.array([zlib.crc32(line.encode()) % BUCKETS for line in job.split("\n")], np.int32))


def openings_of(job: str) -> Ints:
    """A hash of its first no sentences, of its first one, of its first two, and so on."""
    lines = job.encode().split(b"\n")
    return np.array(list(accumulate(lines, lambda before, line: zlib.crc32(line, before), initial=0)))


def encoder_text(job: str, templates: Ints) -> str:
    """One text for all the jobs of a known template, so that a new name in it costs no run of the encoder."""
    template = template_of(job)
    return template if prompt_hashes([template])[0] in templates else job


def _without_stamps(sentence: str) -> str:
    sentence = " ".join(sentence.split()).rstrip(".")
    if _DIGIT.search(sentence):  # as with the cue, most sentences are spared the slow pattern
        sentence = _DATE_OR_ID.sub("_", sentence)
    if not _STAMP_CUE.search(sentence.lower()):
        return sentence
    sentence = _USERS_NAME.sub(r"\1\2_", sentence)
    is_short = len(sentence.replace("_", "").split()) <= _LONGEST_STAMP
    return "" if is_short and sentence.rstrip(")]*").endswith("_") else sentence


@dataclass(frozen=True)
class InstructionHeads(Linear):
    """What a job adds to the outputs of the heads, which read the person's text."""

    sentences: Floats  # (buckets, outputs)
    jobs: Ints  # the hashes of the jobs that came often in training
    templates: Ints  # and of the templates that came with many different names in their blanks
    openings: Ints  # and of the sentences that new jobs began with, before their documents or tools


class InstructionReader:
    """Remembers by hash what it has read, so that a system prompt takes time only once and is not kept."""

    def __init__(
        self, heads: InstructionHeads, familiarity: Familiarity | None, encode: Callable[[str], Floats]
    ) -> None:
        """`familiarity` judges a new job. None: training had too few new jobs to trust any."""
        self._heads, self._familiarity = heads, familiarity
        self._encode = cached(LRUCache(_CACHE_ENTRIES), key=hash, lock=Lock())(encode)
        self._read_once = cached(LRUCache(_CACHE_ENTRIES), key=hash, lock=Lock())(self._read)

    def read(self, instructions: Sequence[str]) -> tuple[Floats, Bools]:
        """What each adds to the outputs, and whether it is familiar."""
        outputs, familiar = zip(*map(self._read_once, instructions), strict=True)
        return np.array(outputs), np.array(familiar)

    def _read(self, instructions: str) -> tuple[Floats, bool]:
        heads, job = self._heads, job_of(instructions)
        text = encoder_text(job, heads.templates)
        states = self._encode(text)[None]
        outputs = heads(states, [job])[0] + heads.sentences[sentence_buckets(job)].sum(axis=0)
        job_hash, text_hash = prompt_hashes([job, text])
        if job_hash in heads.jobs or text_hash in heads.templates:
            return outputs, True
        # Long documents would drown a new order before them, so the opening must be known word for word.
        if not ((detector := self._familiarity) and np.isin(heads.openings, openings_of(job)).any()):
            return outputs, False
        return outputs, bool(detector.admits(detector.distances(states), np.array([log_length(text)]))[0])
