"""Share the caps among processes, so that no money is spent before the store knows that it may be.

A request holds half of the most that it could cost. It is let in if the spend and all holds, its own
included, fit in the cap: then the bill stays within twice the cap. Or it is let in if the spend and the
others' worst cases fit: then the bill stays within the cap and this one request.

A process's lease is its holds and some allowance to spare, which lets requests in with no wait for the
database. The lease of a process that died counts as spent, since nobody knows what became of it.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sqlalchemy import Connection, bindparam, delete, select, update

from proberoute.store import batches
from proberoute.store.database import Database
from proberoute.store.schema import leases
from proberoute.store.spend import Spend, utc_day

Scope = str | None  # a client, or None for all together
Verdict = Literal["admitted", "used_up", "held_back", "unknown"]

PATIENCE_S = 30.0  # how long a request waits for room
_RENEW_S, DEAD_S = 5, 30  # a lease is renewed at least so often, and is a dead process's after so long
_DEMAND_S = 30  # how long a burst sets the size of the spare allowance
# Shares of what is left of a cap. An idle process keeps a little, to go on through an outage of the store.
_IDLE_SPARE, _BUSY_SPARE, _ALL_SPARES = 0.01, 0.1, 1 / 3
_NANO = 10**9  # holds are whole nanodollars, so that their sum returns to exactly zero
_TOTAL = "total"
_OF_OTHERS = select(leases.c.scope, leases.c.usd, leases.c.time).where(leases.c.writer != bindparam("writer"))


class Limit(NamedTuple):
    client: Scope
    period: str  # "day" or "month"
    usd: float
    key_name: str = ""

    @property
    def scope(self) -> str:
        return "total" if self.client is None else self.key_name or self.client[:8]


@dataclass(eq=False, slots=True)
class Hold:
    limits: Sequence[Limit]  # the key's own, then the total
    usd: float
    verdict: Verdict | None = None
    obstacle: Limit | None = None
    wake: Callable[[], object] = lambda: None  # called from the writer's thread, once there is a verdict
    taken: dict[Scope, int] = field(default_factory=dict)
    asked_at: float = 0.0


@dataclass(slots=True)
class _Lease:
    ceiling_usd: float = 0.0  # for this process's count and holds together
    counted_usd: float = 0.0  # that count, when the lease was last renewed
    demand_usd: float = 0.0  # the most that was needed between two renewals
    demand_at: float = 0.0


class Leases:
    def __init__(self, spend: Spend, hurry: Callable[[], None]) -> None:
        self.limits: Sequence[Limit] = ()
        self.renewed_at = 0.0
        self._spend, self._hurry = spend, hurry
        self._leases: defaultdict[Scope, _Lease] = defaultdict(_Lease)
        self._day = ""  # that the leases are good for
        self._held: Counter[Scope] = Counter()
        self._waiting: dict[Hold, None] = {}  # in order of arrival
        self._undercounted: Hold | None = None  # it holds only its key's share of the total
        self._elsewhere: dict[Scope, float] = {}  # the leases of other processes
        self._lost: dict[tuple[str, Scope], float] = {}  # those of dead ones, by day and by month
        self._saved: dict[Scope, float] = {}
        self._saved_at, self._replacements = 0.0, 0

    @property
    def is_waited_for(self) -> bool:
        return bool(self._waiting)

    @property
    def is_settled(self) -> bool:
        return not (self._saved or self._spend.unsaved())

    def follow(self, limits: Sequence[Limit]) -> None:
        with self._spend.lock:
            if limits != self.limits:
                self.doubt()
            self.limits = limits

    def doubt(self) -> None:
        """The spend has changed in the store, so the next request must ask there."""
        self._day = ""
        self._hurry()

    def take(self, hold: Hold) -> bool:
        """Hold it within the leases, or queue it for `renew` to give a verdict. Always `release` it."""
        with self._spend.lock:
            fits, now = self._day == utc_day(), time.monotonic()
            for limit in hold.limits:
                lease = self._leases[limit.client]
                needed = self._spend.counted_usd[limit.client] + self._held[limit.client] / _NANO + hold.usd
                fits &= needed < lease.ceiling_usd
                if needed - lease.counted_usd >= lease.demand_usd or now - lease.demand_at > _DEMAND_S:
                    lease.demand_usd, lease.demand_at = needed - lease.counted_usd, now
            if fits:
                self._add(hold, {limit.client: hold.usd for limit in hold.limits})
            else:
                hold.asked_at, self._waiting[hold] = now, None
                self._hurry()
            return fits

    def release(self, hold: Hold) -> None:
        with self._spend.lock:
            self._held.subtract(hold.taken)
            self._waiting.pop(hold, None)
            if hold is self._undercounted:
                self._undercounted = None
        if hold.verdict == "admitted":  # it had to ask, so room may be short, here or at another process
            self._hurry()

    def spent_usd(self, limits: Sequence[Limit]) -> dict[Limit, float]:
        """What counts against each limit. Guesses about a key fill no more of the total than its own cap."""
        today, spent = utc_day(), {}
        caps = {(limit.client, limit.period): limit.usd for limit in limits}
        for period, name in (("day", today), ("month", today[:7])):
            by_client, total = self._spend.by_client(name), 0.0
            for client, (cost_usd, unseen_usd) in by_client.items():
                share = caps.get((client, "day"), math.inf) * (1 if period == "day" else int(today[8:]))
                share = min(share, caps.get((client, "month"), math.inf))
                total += cost_usd + min(unseen_usd, max(share - cost_usd, 0))
            for limit in limits:
                if limit.period == period:
                    own = total if limit.client is None else sum(by_client.get(limit.client, ()))
                    spent[limit] = own + self._lost.get((name, limit.client), 0)
        return spent

    def lost_usd(self, limit: Limit) -> float:
        """What dead processes had leased of it."""
        return self._lost.get((utc_day() if limit.period == "day" else utc_day()[:7], limit.client), 0)

    def renew(self, database: Database) -> None:
        """Save the spend, judge the requests that wait, and lease anew: all in one transaction."""
        if not self.limits and self.is_settled and not self._waiting:
            return
        verdicts: dict[Hold, Verdict] = {}
        try:
            with database.transaction() as connection:
                if database.replacements != self._replacements:
                    self._replacements, self._saved = database.replacements, {}
                    self._spend.expect_another_store()
                if self.limits or self._waiting or self._replacements:
                    database.take_turn(connection)
                    self._spend.repay(connection)
                    self._read(connection)
                with self._spend.lock:
                    today, limits, totals = utc_day(), self.limits, self._spend.unsaved()
                    spent = self.spent_usd([*{*limits, *(each for h in self._waiting for each in h.limits)}])
                    verdicts = {hold: v for hold in self._waiting if (v := self._judge(hold, spent))}
                    leased, ceilings = self._size_leases(spent)
                self._spend.save(connection, totals)
                self._save(connection, leased)
        except BaseException:
            with self._spend.lock:
                self._saved = dict.fromkeys(self._saved, math.nan)  # the commit may or may not have happened
                self._tell(dict.fromkeys(self._waiting, "unknown"))
            raise
        self._spend.mark_saved(totals)
        self._saved = leased
        with self._spend.lock:
            self._day, self.renewed_at = today if limits == self.limits else "", time.monotonic()
            for scope, ceiling_usd in ceilings.items():
                self._leases[scope].ceiling_usd = ceiling_usd
            self._tell(verdicts)

    def _read(self, connection: Connection) -> None:
        elsewhere: defaultdict[Scope, float] = defaultdict(float)
        lost: defaultdict[tuple[str, Scope], float] = defaultdict(float)
        for name, usd, renewed in connection.execute(_OF_OTHERS, {"writer": self._spend.writer}):
            scope = None if name == _TOTAL else name
            if abs(time.time() - renewed) < DEAD_S:
                elsewhere[scope] += usd
            else:
                lost[utc_day(renewed), scope] += usd
                lost[utc_day(renewed)[:7], scope] += usd
        self._elsewhere, self._lost = elsewhere, lost
        self._spend.read_others(connection)

    def _room(self, limit: Limit, spent: dict[Limit, float]) -> tuple[float, float, float]:
        """What is left of a cap, what would be if dead processes met their worst case, and what is held."""
        left, lost = limit.usd - spent[limit], self.lost_usd(limit)
        return left, left - lost, self._elsewhere.get(limit.client, 0) + self._held[limit.client] / _NANO

    def _judge(self, hold: Hold, spent: dict[Limit, float]) -> Verdict | None:
        """None: it goes on waiting."""
        amounts: dict[Scope, float] = {}
        hold.obstacle, share_usd = None, hold.usd
        for limit in hold.limits:
            left, surely_left, held = self._room(limit, spent)
            # Many small shares could hide many large bills. So after the first, each must fit in full.
            must_fit = limit.client is None and share_usd < hold.usd and self._undercounted is not None
            share_usd = hold.usd if must_fit else share_usd
            usd = amounts[limit.client] = share_usd if limit.client is None else hold.usd
            if usd >= left and surely_left <= 0:
                hold.obstacle = limit
                return "used_up"
            if held + usd >= left and (must_fit or 2 * held >= surely_left):
                hold.obstacle = hold.obstacle or limit
            if limit.client is not None:  # a key holds back no more of the total than is left of its own cap
                share_usd = min(share_usd, max(left - self._held[limit.client] / _NANO, 0))
        if hold.obstacle is None:
            self._add(hold, amounts)
            if amounts.get(None, hold.usd) < hold.usd:
                self._undercounted = hold
            return "admitted"
        return None if time.monotonic() - hold.asked_at < PATIENCE_S else "held_back"

    def _size_leases(self, spent: dict[Limit, float]) -> tuple[dict[Scope, float], dict[Scope, float]]:
        """The leases to store, and the ceilings that they allow once stored. A lower one holds at once."""
        spares: dict[Scope, float] = {}
        for limit in self.limits:
            lease, (left, surely_left, held) = self._leases[limit.client], self._room(limit, spent)
            demand_usd = lease.demand_usd if time.monotonic() - lease.demand_at < _DEMAND_S else 0
            idle = _IDLE_SPARE * surely_left / (1 if limit.period == "day" else 30)
            wanted = max(idle, min(2 * demand_usd, _BUSY_SPARE * surely_left))
            # A hold that passes the cap was for one request alone, and must not be used again.
            spare = max(min(wanted, _ALL_SPARES * surely_left - held), 0) if held < left else -math.inf
            spares[limit.client] = min(spare, spares.get(limit.client, math.inf))
        leased, ceilings = {}, {}
        for scope, lease in self._leases.items():
            held, spare = self._held[scope] / _NANO, spares.get(scope, -math.inf)
            lease.counted_usd = self._spend.counted_usd[scope]
            ceilings[scope] = lease.counted_usd + held + spare
            lease.ceiling_usd = min(lease.ceiling_usd, ceilings[scope])
            if usd := held + max(spare, 0):
                leased[scope] = usd
        return leased, ceilings

    def _save(self, connection: Connection, leased: dict[Scope, float]) -> None:
        own, now = leases.c.writer == self._spend.writer, time.time()
        before, self._saved = self._saved, self._saved | leased  # if this fails, any of them may be stored
        changed = [
            {"writer": self._spend.writer, "scope": _name(scope), "usd": usd, "time": now}
            for scope, usd in leased.items()
            if usd != before.get(scope)
        ]
        if changed:
            batches.insert(connection, leases, changed, replace=True)
        if ended := [_name(scope) for scope in before.keys() - leased.keys()]:
            connection.execute(delete(leases).where(own, leases.c.scope.in_(ended)))
        if leased and abs(now - self._saved_at) > _RENEW_S:
            connection.execute(update(leases).where(own).values(time=now))
            self._saved_at = now

    def _add(self, hold: Hold, amounts: dict[Scope, float]) -> None:
        hold.taken = {scope: round(usd * _NANO) for scope, usd in amounts.items()}
        self._held.update(hold.taken)

    def _tell(self, verdicts: dict[Hold, Verdict]) -> None:
        for hold, verdict in verdicts.items():
            if hold in self._waiting:
                del self._waiting[hold]
                hold.verdict = verdict
                hold.wake()


def _name(scope: Scope) -> str:
    return _TOTAL if scope is None else scope
