"""Text to token ids, within the token budget."""

from pathlib import Path

from tokenizers import Tokenizer

from proberoute.probes.spec import EncoderSpec

_CHARS_PER_TOKEN = 8  # about twice the usual, so that the cut in characters seldom costs a token


def ends_of(text: str, chars: int) -> str:
    """The start and the end of a long prompt: the task is stated there, around the material."""
    if len(text) > chars:
        text = f"{text[: chars // 2]}\n{text[-(chars // 2) :]}"
    return text.encode(errors="replace").decode().strip()  # JSON can carry half a surrogate pair


class BudgetTokenizer:
    def __init__(self, folder: Path, spec: EncoderSpec) -> None:
        self.budget = spec.token_budget
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = True  # "<|im_end|>" in a prompt is text
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, budget: int | None = None) -> list[int]:
        budget = budget or self.budget
        # Cutting first makes the cost of tokenising independent of the prompt's size.
        return self.with_offsets(ends_of(text, budget * _CHARS_PER_TOKEN), budget)[0]

    def with_offsets(self, text: str, budget: int) -> tuple[list[int], list[tuple[int, int]]]:
        """The first and last tokens of `text`, and the characters that each stands for."""
        encoded, head = self._tokenizer.encode(text, add_special_tokens=False), budget // 2
        ids, offsets = encoded.ids, encoded.offsets
        del ids[head : head - budget], offsets[head : head - budget]
        return ids, offsets
