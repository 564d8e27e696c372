"""Hand a finished request to all who count it: the budget, the metrics, the log and the store."""

import random
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from proberoute.backends.attempt import Receipt
from proberoute.backends.client import encode_json
from proberoute.backends.request import ModelRequest, requested_model
from proberoute.engine.budget import Budget
from proberoute.engine.logs import log
from proberoute.engine.route import Route
from proberoute.engine.trace import Trace
from proberoute.router.store_config import CaptureConfig
from proberoute.server.exchange import Exchange
from proberoute.store.records import client_id, is_an_id
from proberoute.store.retention import DAY_S
from proberoute.store.schema import captures, requests
from proberoute.store.store import Store
from proberoute.store.writer import MAX_ROW_BYTES

if TYPE_CHECKING:
    from proberoute.server.metrics import Metrics

# Not the whole body: other fields may name a person, or hold a token for an MCP server.
_CAPTURED_PARAMS = (
    *("temperature", "top_p", "max_tokens", "max_completion_tokens", "max_output_tokens", "stop"),
    *("stop_sequences", "response_format", "text", "reasoning_effort", "reasoning", "thinking"),
    *("tool_choice", "previous_response_id", "conversation"),
)


@dataclass(frozen=True, slots=True)
class Entry:
    """A trace, with who asked for it and how long they waited. Times are from the request's arrival."""

    request_id: str
    client: str
    key_name: str
    endpoint: str
    route: Route
    trace: Trace
    request: ModelRequest | None  # None: it was not a generation
    shadow_cost_usd: float | None  # in shadow mode, what routing's own plan would have cost
    decide_s: float
    first_token_s: float | None
    total_s: float

    @classmethod
    def of(
        cls,
        exchange: Exchange,
        endpoint: str,
        route: Route,
        trace: Trace,
        decided_at: float,
        request: ModelRequest | None = None,
        shadow_cost_usd: float | None = None,
    ) -> Self:
        arrived = exchange.arrived
        times = (
            decided_at - arrived,
            trace.released_at and trace.released_at - arrived,
            time.monotonic() - arrived,
        )
        who = exchange.request_id, exchange.client, exchange.key_name
        return cls(*who, endpoint, route, trace, request, shadow_cost_usd, *times)


class Accounts:
    def __init__(self, capture: CaptureConfig, store: Store, budget: Budget, metrics: "Metrics") -> None:
        self._capture, self._store, self._budget, self._metrics = capture, store, budget, metrics

    def draws_for_capture(self) -> bool:
        return random.random() < self._capture.sample_rate

    def record(self, entry: Entry, is_captured: bool = False) -> None:
        trace, arrived = entry.trace, time.time() - entry.total_s
        self._budget.charge(entry.client, trace.cost_usd, trace.unseen_usd or 0)
        self._metrics.record(entry)
        steps = [_step_of(receipt) for receipt in trace.receipts]
        _log(entry, steps)
        rate = self._capture.sample_rate if entry.request else 0
        own = {"time": arrived, "capture_probability": rate, "steps": steps}
        self._store.writer.add(requests, _request_row(entry) | own)
        if not (entry.request and is_captured and trace.status == 200 and trace.answer):
            return
        if row := _capture_row(entry.request, trace.answer.text):
            times = {"time": arrived, "expires": arrived + self._capture.keep_days * DAY_S}
            self._store.writer.add(captures, row | times | {"request_id": entry.request_id})


def _step_of(receipt: Receipt) -> dict[str, Any]:
    basis = "estimated" if receipt.usage.estimated else "reported"
    return {
        "backend": receipt.backend,
        "result": receipt.result,
        "input_tokens": receipt.usage.input_tokens,
        "output_tokens": receipt.usage.output_tokens,
        "basis": "unpriced" if receipt.cost_usd is None else basis,
        "cost_usd": receipt.cost_usd and round(receipt.cost_usd, 9),
        "seconds": round(receipt.seconds, 4),
    }


def _log(entry: Entry, steps: list[dict[str, Any]]) -> None:
    trace = entry.trace
    log(
        "request",
        request_id=entry.request_id,
        client=entry.key_name or entry.client[:8] or None,
        route=entry.route.name,
        endpoint=entry.endpoint,
        backend=trace.backend,
        reason=trace.reason,
        status=trace.status,
        cost_usd=round(trace.cost_usd, 9),
        saving_usd=round(trace.saving_usd, 9),
        first_token_s=entry.first_token_s and round(entry.first_token_s, 4),
        total_s=round(entry.total_s, 4),
        attempts=steps,
    )


def _request_row(entry: Entry) -> dict[str, Any]:
    trace, route, request = entry.trace, entry.route, entry.request
    plan, chances, reference = trace.plan, trace.chances, route.reference.name
    row = {
        "id": entry.request_id,
        "client": client_id(entry.client),
        "key_name": entry.key_name or None,
        "completion_id": trace.completion_id if is_an_id(trace.completion_id) else None,
        "status": trace.status,
        "endpoint": entry.endpoint,
        "route": route.name,
        "probe": route.router.probe.version,
        "reference": reference,
        "backend": trace.backend,
        "reason": trace.reason,
        "p_success": chances.get(trace.backend),
        "decided_backend": plan.backend,
        "decided_reason": plan.reason,
        "candidates": plan.candidates or None,
        "plan": plan.steps,
        "input_tokens": trace.usage.input_tokens,
        "cached_tokens": trace.usage.cached_tokens,
        "output_tokens": trace.usage.output_tokens,
        "decide_s": entry.decide_s,
        "first_token_s": entry.first_token_s,
        "total_s": entry.total_s,
        "added_wait_s": trace.added_wait_s,
        "draft_cost_usd": trace.draft_cost_usd,
        "unseen_usd": trace.unseen_usd,
    }
    if request:
        row["requested_model"] = model if is_an_id(model := requested_model(request.body)) else None
        row["loss_limit"] = route.config.loss_limit if request.loss_limit is None else request.loss_limit
    if trace.is_priced:
        row["cost_usd"], row["reference_cost_usd"] = trace.cost_usd, trace.reference_cost_usd
        row["shadow_cost_usd"] = entry.shadow_cost_usd
    if check := trace.check:
        row["check"], row["p_answer_right"], row["check_s"] = check.result, check.p_right, check.seconds
    if plan.proposed and entry.shadow_cost_usd is not None:
        row["shadow_backend"], row["shadow_reason"] = plan.proposed.backend, plan.proposed.reason
    if chances:
        row["predicted_loss"] = chances[reference] - chances[str(row.get("shadow_backend", trace.backend))]
    return row


def _capture_row(request: ModelRequest, answer: str | None) -> dict[str, Any] | None:
    """None: it is too large to keep."""
    if answer is None or request.size_bytes > MAX_ROW_BYTES:
        return None
    params = {name: request.body[name] for name in _CAPTURED_PARAMS if name in request.body}
    if isinstance(tools := request.body.get("tools"), list) and not request.needs_provider:
        params["tools"] = tools
    return {
        "prompt": _storable(request.text),
        "answer": _storable(answer),
        # Spelled out here, since escapes keep what neither orjson nor PostgreSQL's text can hold.
        "messages": encode_json(request.history).decode(),
        "params": encode_json(params).decode(),
        "needs": sorted(request.needs),
    }


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", "")
