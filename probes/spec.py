"""Everything that decides an encoder's features, so that training and serving get the same ones."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from proberoute.probes.checkpoint import DEFAULT_ENCODER, find_checkpoint
from proberoute.probes.errors import EncoderError

DEFAULT_DEPTH = 6
TOKEN_BUDGET = 256
ANSWER_BUDGET = 512
_PLACEHOLDER = "PROBEROUTE-PROMPT"


class EncoderSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str  # a Hugging Face name, or a folder
    revision: str
    layers: tuple[PositiveInt, ...] = Field(min_length=1)  # the blocks whose output is read, from 1
    token_budget: int = Field(ge=2)
    opening: tuple[NonNegativeInt, ...] = Field(min_length=1)  # template tokens before the prompt
    closing: tuple[NonNegativeInt, ...]  # and after it

    @property
    def depth(self) -> int:
        return max(self.layers)

    @property
    def max_tokens(self) -> int:
        """The longest input that an engine takes: a prompt in its template, an answer, and its end."""
        return len(self.opening) + self.token_budget + len(self.closing) + ANSWER_BUDGET + 1

    @property
    def label(self) -> str:
        return f"{' and '.join(f'layer {layer}' for layer in self.layers)} of {self.model}"

    def deepest_only(self) -> Self:
        return self.model_copy(update={"layers": (self.depth,)})


def pin_encoder(model: str | None = None, depth: int | None = None) -> EncoderSpec:
    """Describe up to `depth` layers of `model` as it is today. NAME@REVISION picks a revision."""
    model = model or DEFAULT_ENCODER
    if Path(model).is_dir():
        model, revision = str(Path(model).resolve()), ""
    else:
        model, _, revision = model.partition("@")
    checkpoint = find_checkpoint(model, revision or None)
    from proberoute.probes.chat_template import ChatTemplate  # only training needs Jinja

    try:
        template, blocks = ChatTemplate(checkpoint.folder), checkpoint.blocks
        before, _, after = template.text([{"role": "user", "content": _PLACEHOLDER}]).partition(_PLACEHOLDER)
    except Exception as error:  # each library has its own errors for a damaged or unfit model
        raise EncoderError(f"cannot load {model} as the encoder: {error}") from error
    opening, closing = template.encode(before or "\n"), template.encode(after)
    return EncoderSpec(
        model=model,
        revision=checkpoint.revision,
        layers=tuple(range(1, min(depth or DEFAULT_DEPTH, blocks) + 1)),
        token_budget=TOKEN_BUDGET,
        # A template's stock system prompt says nothing about difficulty, so no time goes on it. The
        # first token stays because attention rests on it, and the last two open the user's turn.
        opening=(opening[0], *opening[1:][-2:]),
        closing=tuple(closing),
    )
