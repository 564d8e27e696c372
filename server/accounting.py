"""Hand a finished request to all who count it: the budget, the metrics, the log and the store."""

import random
import time
from typing import Any

from proberoute.backends.client import encode_json
from proberoute.backends.request import ModelRequest, requested_model
from proberoute.backends.usage import Receipt
from proberoute.engine.budget import Budget
from proberoute.engine.logs import log
from proberoute.engine.route import Route
from proberoute.engine.trace import Trace, draft_cost_usd, proposed_cost_usd
from proberoute.router.store_config import CaptureConfig
from proberoute.server.exchange import Exchange
from proberoute.server.metrics import Metrics, Waits
from proberoute.store.records import client_id, is_an_id
from proberoute.store.schema import captures, requests
from proberoute.store.store import Store
from proberoute.store.writer import MAX_ROW_BYTES

# Not the whole body: other fields may name a person, or hold a token for an MCP server.
_CAPTURED_PARAMS = (
    *("temperature", "top_p", "max_tokens", "max_completion_tokens", "max_output_tokens", "stop"),
    *("stop_sequences", "response_format", "text", "reasoning_effort", "reasoning", "thinking"),
    *("tool_choice", "previous_response_id", "conversation"),
)


class Accounts:
    def __init__(self, capture: CaptureConfig, store: Store, budget: Budget, metrics: Metrics) -> None:
        self._capture, self._store, self._budget, self._metrics = capture, store, budget, metrics

    def draws_for_capture(self) -> bool:
        return random.random() < self._capture.sample_rate

    def record(
        self,
        exchange: Exchange,
        endpoint: str,
        route: Route,
        trace: Trace,
        request: ModelRequest | None = None,
        is_captured: bool = False,
    ) -> None:
        """Only a generation has a `request`."""
        cost_usd, arrived = trace.cost_usd, exchange.arrived
        self._budget.charge(exchange.client, cost_usd, trace.unseen_usd or 0)
        first_token_s = trace.released_at and trace.released_at - arrived
        waits = Waits(exchange.decided - arrived, first_token_s, time.monotonic() - arrived)
        shadow_usd = None
        if request and route.config.shadow and trace.plan.proposed:
            shadow_usd = proposed_cost_usd(request, trace, trace.plan.proposed, route)
        self._metrics.record(route, trace, waits, shadow_usd)

        steps = [_step_of(receipt) for receipt in trace.receipts]
        log(
            "request",
            request_id=exchange.request_id,
            client=exchange.key_name or exchange.client[:8] or None,
            route=route.name,
            endpoint=endpoint,
            backend=trace.backend,
            reason=trace.reason,
            status=trace.status,
            cost_usd=round(cost_usd, 9),
            saving_usd=round(trace.saving_usd, 9),
            first_token_s=first_token_s and round(first_token_s, 4),
            total_s=round(waits.total_s, 4),
            attempts=steps,
        )
        row = _request_row(exchange, route, trace, request, shadow_usd) | waits._asdict()
        rate = self._capture.sample_rate if request else 0
        row.update(time=time.time() - waits.total_s, endpoint=endpoint, steps=steps, capture_probability=rate)
        self._store.writer.add(requests, row)
        if request and is_captured and trace.status == 200 and (kept := _capture_row(request, trace.text)):
            self._store.writer.add(captures, kept | {"time": row["time"], "request_id": row["id"]})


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


def _request_row(
    exchange: Exchange, route: Route, trace: Trace, request: ModelRequest | None, shadow_usd: float | None
) -> dict[str, Any]:
    plan, chances, reference = trace.plan, trace.chances, route.reference.name
    row = {
        "id": exchange.request_id,
        "client": client_id(exchange.client),
        "key_name": exchange.key_name or None,
        "completion_id": trace.completion_id if is_an_id(trace.completion_id) else None,
        "status": trace.status,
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
        "added_wait_s": trace.added_wait_s,
        "draft_cost_usd": draft_cost_usd(trace.receipts),
        "unseen_usd": trace.unseen_usd,
    }
    if request:
        row["requested_model"] = model if is_an_id(model := requested_model(request.body)) else None
        row["loss_limit"] = route.config.loss_limit if request.loss_limit is None else request.loss_limit
    if trace.is_priced:
        row["cost_usd"], row["reference_cost_usd"] = trace.cost_usd, trace.reference_cost_usd
        row["shadow_cost_usd"] = shadow_usd
    if check := trace.check:
        row["check"], row["p_answer_right"], row["check_s"] = check.result, check.p_right, check.seconds
    shadowed = None if shadow_usd is None else plan.proposed
    if shadowed:
        row["shadow_backend"], row["shadow_reason"] = shadowed.backend, shadowed.reason
    if shadowed and shadowed.usual_end:
        row["predicted_loss"] = shadowed.usual_end.loss
    elif chances:
        row["predicted_loss"] = chances[reference] - chances[(shadowed or trace).backend]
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
