"""What became of one request. It is frozen: the reply's headers, metrics, log and store all just read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from proberoute.backends.attempt import Receipt
from proberoute.backends.errors import Headers, HttpError
from proberoute.backends.transcript import Transcript
from proberoute.backends.usage import Usage
from proberoute.router.plan import Draft, Plan

CLIENT_LEFT = 499  # nginx's status for it


class PlainReply(NamedTuple):
    status: int
    content: bytes
    headers: Headers


@dataclass(frozen=True, slots=True)
class DraftCheck:
    """What came of a plan's drafts."""

    result: str  # "accepted", "rejected" or "unchecked"
    p_right: float | None = None
    seconds: float | None = None  # that reading them took


@dataclass(frozen=True, slots=True)
class Trace:
    plan: Plan
    backend: str  # the one that answered, or was asked last
    reason: str
    status: int  # what the client got; for a stream that failed, what it would have got
    receipts: tuple[Receipt, ...]
    usage: Usage  # of the answer alone
    reference_cost_usd: float
    failed_over: tuple[str, ...] = ()  # backends that failed, or were skipped
    dropped: tuple[str, ...] = ()  # parameters that the answering backend was not sent
    check: DraftCheck | None = None
    added_wait_s: float | None = None  # by drafts, checks and caps. None: the plan had none
    released_at: float | None = None  # when a stream's first output went to the client, by time.monotonic
    is_finished: bool = False  # the answer gave a reason for its end
    completion_id: Any = None  # as the backend gave it
    answer: Transcript | None = None
    drafts: Mapping[str, Draft] = field(default_factory=dict)  # each backend's whole answer, if text is kept
    reply: PlainReply | None = None  # an answer that is yet to be sent
    error: HttpError | None = None  # one that the client is yet to be told of

    @property
    def cost_usd(self) -> float:
        return sum(receipt.cost_usd or 0 for receipt in self.receipts)

    @property
    def is_priced(self) -> bool:
        return all(receipt.cost_usd is not None for receipt in self.receipts)

    @property
    def unseen_usd(self) -> float | None:
        """What more may have been billed. None: all of the usage was seen."""
        guesses = [receipt.unseen_usd for receipt in self.receipts if receipt.usage.estimated]
        return sum(guesses) if guesses else None

    @property
    def saving_usd(self) -> float:
        return self.reference_cost_usd - self.cost_usd

    @property
    def discarded(self) -> list[Receipt]:
        """Answers that the plan paid for and threw away."""
        return [receipt for receipt in self.receipts if receipt.result in ("escalated", "capped")]

    @property
    def draft_cost_usd(self) -> float | None:
        return sum(receipt.cost_usd or 0 for receipt in discarded) if (discarded := self.discarded) else None

    @property
    def chances(self) -> dict[str, float]:
        """Each backend's predicted success. A draft that was kept has been read, so more is known of it."""
        chances = {each.name: each.p_success for each in self.plan.candidates}
        if self.check and self.check.result == "accepted" and self.check.p_right is not None:
            chances[self.backend] = self.check.p_right
        return chances if self.backend in chances else {}  # a learned probe may not know a fallback
