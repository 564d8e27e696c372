"""Spend caps, for each client key and in all, by the UTC day and month. store/leases.py shares them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from proberoute.backends.errors import HttpError
from proberoute.backends.request import ModelRequest
from proberoute.backends.usage import Usage
from proberoute.engine.conversations import store_unavailable
from proberoute.engine.route import Route
from proberoute.probes.errors import ConfigError
from proberoute.router.keys import ClientKey
from proberoute.router.plan import Plan, Step
from proberoute.router.prices import Price
from proberoute.router.store_config import Cap, CapsConfig
from proberoute.store.database import StoreError
from proberoute.store.leases import Hold, Limit
from proberoute.store.records import Record, client_id, correct_record, find_records, is_an_id
from proberoute.store.store import Store
from proberoute.store.writer import FLUSH_S

_SILENCE_S = 5  # how long a request waits for a store that does not answer
_MOST_USD = 1e9  # a request may ask for any number of tokens


def limits_of(config: CapsConfig, keys: Sequence[ClientKey]) -> list[Limit]:
    fingerprints = [key.client[:8] for key in keys if not key.name]
    if unknown := config.keys.keys() - fingerprints:
        raise ConfigError(
            f"caps.keys: no client key has the fingerprint {min(unknown)}; "
            f"theirs are: {', '.join(fingerprints) or 'none is set'}"
        )

    def limits(client: str | None, key_name: str, *caps: Cap) -> Iterator[Limit]:
        usd = {name: value for cap in caps for name, value in cap if value is not None}
        for period in ("month", "day"):  # the month first: it is the longer wait
            if f"{period}_usd" in usd:
                yield Limit(client, period, usd[f"{period}_usd"], key_name)

    found = list(limits(None, "", config.total))
    for key in keys or [ClientKey("", ())]:  # with no keys, all are one client
        own = config.keys.get(key.client[:8], key.settings.caps)
        found += limits(client_id(key.client), key.name, config.each_key, own)
    return found


def most_cost_usd(request: ModelRequest, plan: Plan, route: Route) -> tuple[float, float]:
    """About the most that the whole plan could cost, and the part of that which the client asked for."""
    costs = {step: _step_costs_usd(request, step, route) for step in plan.steps}
    if fallbacks := {Step(name): _step_costs_usd(request, Step(name), route) for name in plan.fallbacks}:
        dearest = max(fallbacks, key=fallbacks.__getitem__)
        costs[dearest] = fallbacks[dearest]
    most, stated = zip(*costs.values(), strict=True)
    return sum(most), max(stated)


def _step_costs_usd(request: ModelRequest, step: Step, route: Route) -> tuple[float, float]:
    backend, asked = route.backend(step.backend, request), request.max_output_tokens
    ceiling = backend.recent.long_answer_tokens(request.client)
    longest = min(filter(None, (asked, step.max_output_tokens)), default=ceiling)
    # Any request may have one answer. Each further one that it asks for is its own doing.
    stated = longest * (1 - 1 / request.answers)
    most_usd = backend.config.calls * backend.cost_usd(request, longest)
    return most_usd, most_usd if asked else backend.config.calls * backend.cost_usd(request, stated)


class Budget:
    """A `client` is a `ClientKey.client`, or "" without keys. Any other name, such as "spot_checks", has only
    the total as its cap."""

    def __init__(self, caps: CapsConfig, keys: Sequence[ClientKey], store: Store) -> None:
        self.limits = limits_of(caps, keys)
        self._store, self._leases = store, store.leases
        self._summed_at, self._spent = -1, dict[Limit, float]()
        self._total = [limit for limit in self.limits if limit.client is None]
        self._of: dict[str, list[Limit]] = {}
        for limit in self.limits:
            if limit.client is not None:
                self._of.setdefault(limit.client, []).append(limit)
        if not self._leases.limits:  # or else at its first request, since this reload may yet be refused
            self._leases.follow(self.limits)

    def spent_usd(self, limit: Limit) -> float:
        """What counts against it: the booked cost, unseen usage, and what dead processes had leased."""
        if self._summed_at != (changes := self._store.spend.changes):
            self._summed_at, self._spent = changes, self._leases.spent_usd(self.limits)
        return self._spent[limit]

    def is_capped(self, client: str) -> bool:
        return bool(self._total) or client_id(client) in self._of

    @asynccontextmanager
    async def holding(self, client: str, worst_usd: float, stated_usd: float) -> AsyncIterator[None]:
        """Refuse a request, or hold back money for it. `charge` it inside the block.

        `worst_usd` is about the most that it could cost, and `stated_usd` the part of that which the client
        asked for outright. Near a cap this waits, so cancel it if the client leaves.
        """
        if self._leases.limits is not self.limits:
            self._leases.follow(self.limits)
        own = self._of.get(client_id(client), [])
        if not (limits := own + self._total):
            yield
            return
        hold = Hold(limits, min(worst_usd, _MOST_USD) / 2)
        for limit in own if self._total and client else ():
            if stated_usd > 2 * limit.usd > 0:
                raise _too_dear(limit, stated_usd)
        try:
            if not self._leases.take(hold):
                await self._wait_for_room(hold)
            yield
        finally:
            self._leases.release(hold)

    def charge(self, client: str, cost_usd: float, unseen_usd: float = 0) -> None:
        """`unseen_usd` is what more the backend may have billed, because we never saw its usage.

        For `correct` to find the guess, the request's record must hold its `completion_id`, and this same
        `cost_usd` and `unseen_usd`. Its `unseen_usd` is null if the usage was seen, and may be 0 if not.
        """
        self._store.spend.add(client_id(client), cost_usd, unseen_usd)

    async def correct(
        self, client: str, completion_id: str, usage: Usage, price_in: Callable[[Record], Price | None]
    ) -> float:
        """Replace a guess with the real usage, once however often it is shown. Returns the change in cost.

        If the store is down, the guess stands until the next poll.
        """
        if not is_an_id(completion_id):
            return 0
        search = partial(find_records, client=client_id(client), any_id=completion_id)
        real = {name: getattr(usage, name) for name in ("input_tokens", "cached_tokens", "output_tokens")}
        change_usd = 0.0
        with suppress(StoreError):
            for record in await self._store.wait_for(search, 4 * FLUSH_S):
                if record["unseen_usd"] is not None and (price := price_in(record)):
                    real["cost_usd"] = usage.cost_usd(price)
                    change_usd = await self._store.write(partial(correct_record, record=record, real=real))
                    self._leases.doubt()
                    break
        return change_usd

    async def _wait_for_room(self, hold: Hold) -> None:
        judged = asyncio.Event()
        hold.wake = partial(asyncio.get_running_loop().call_soon_threadsafe, judged.set)
        while hold.verdict is None:
            left_s = max(hold.asked_at, self._leases.renewed_at) + _SILENCE_S - time.monotonic()
            if left_s <= 0:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(left_s):
                    await judged.wait()
        if hold.verdict == "admitted":
            return
        if hold.verdict == "used_up" and hold.obstacle:
            raise _used_up(hold.obstacle, self._leases.lost_usd(hold.obstacle))
        if hold.verdict == "held_back" and hold.obstacle:
            message = (
                f"requests in flight may use up what is left of {_named(hold.obstacle)}; try again, "
                "or set a lower max_tokens, which holds back less"
            )
            raise HttpError(429, "spend_cap_reached", message, headers=[(b"retry-after", b"1")])
        spent = self._leases.spent_usd(self.limits)
        for limit in hold.limits:
            if spent[limit] >= limit.usd:
                raise _used_up(limit, self._leases.lost_usd(limit))
        raise store_unavailable("what is left of the spend caps is not known")


def _used_up(limit: Limit, lost_usd: float) -> HttpError:
    now = datetime.now(UTC)
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    reset = midnight + timedelta(days=1)
    if limit.period == "month":
        reset = (midnight.replace(day=1) + timedelta(days=32)).replace(day=1)
    headers = [
        (b"retry-after", b"%d" % ((reset - now).total_seconds() + 1)),
        (b"x-should-retry", b"false"),  # or the SDKs would try twice more
    ]
    lost = f", counting ${lost_usd:.3g} that a killed process had held back" if lost_usd else ""
    message = f"{_named(limit)} is used up{lost}; it starts again at {reset:%Y-%m-%d %H:%M} UTC"
    return HttpError(429, "spend_cap_reached", message, headers=headers)


def _too_dear(limit: Limit, stated_usd: float) -> HttpError:
    message = (
        f"this request alone could cost ${stated_usd:.3g}, over twice {_named(limit)}; "
        "send a shorter prompt, or ask for fewer tokens or answers"
    )
    return HttpError(429, "spend_cap_reached", message, headers=[(b"x-should-retry", b"false")])


def _named(limit: Limit) -> str:
    return f"{'this key' if limit.client else 'the gateway'}'s spend cap of ${limit.usd:g} a {limit.period}"
