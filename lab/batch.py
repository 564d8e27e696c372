"""Split an OpenAI batch file into one for each backend, as the gateway would route it in single calls."""

import asyncio
import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, NoReturn, cast
from urllib.parse import quote

from proberoute.backends.apis import CHAT, MESSAGES, RESPONSES
from proberoute.backends.backend import Backend, deployments_of
from proberoute.backends.client import Json, encode_json
from proberoute.backends.errors import HttpError
from proberoute.backends.outgoing import outgoing
from proberoute.backends.request import ModelRequest
from proberoute.engine.conversations import Conversations
from proberoute.engine.route import Route, backends_of
from proberoute.probes.errors import ConfigError, ProberouteError
from proberoute.probes.queue import REMOTE_BATCH_SIZE, EncoderQueue
from proberoute.router.config import BackendConfig, RouterConfig
from proberoute.router.router import Router
from proberoute.router.routes import line_that_routes, load_route
from proberoute.store.store import Store

UNROUTED = "unrouted"  # the file for lines that are copied as they are
BATCH_PRICE = 0.5  # the share of the list price that OpenAI, Anthropic and Google charge
_APIS = {f"/v1{api.path}": api for api in (CHAT, RESPONSES, MESSAGES)}
_MOST_CAUSES = 10


class Placed(NamedTuple):
    file: str
    line: bytes
    reason: str
    cost_usd: float = 0
    reference_cost_usd: float = 0
    dropped: Sequence[str] = ()


@dataclass
class Split:
    """Costs are estimates, at list prices."""

    promise: str
    reasons: dict[str, Counter[str]] = field(default_factory=dict)  # by file
    dropped: Counter[str] = field(default_factory=Counter)
    cost_usd: float = 0
    reference_cost_usd: float = 0

    def add(self, placed: Placed) -> None:
        reasons = self.reasons.setdefault(placed.file, Counter())
        reasons[placed.reason if placed.reason in reasons or len(reasons) < _MOST_CAUSES else "other"] += 1
        self.dropped.update(placed.dropped)
        self.cost_usd += placed.cost_usd
        self.reference_cost_usd += placed.reference_cost_usd

    def describe(self, out: Path) -> Iterator[str]:
        for name, reasons in self.reasons.items():
            why = "; ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common())
            yield f"{out / name}.jsonl: {reasons.total():,} requests ({why})"
        if self.dropped:
            yield f"Dropped or changed to suit a backend: {', '.join(sorted(self.dropped))}."
        if self.reference_cost_usd:
            routed, alone = BATCH_PRICE * self.cost_usd, BATCH_PRICE * self.reference_cost_usd
            yield (
                f"At half price, the batch costs about ${routed:,.4f} routed, and ${alone:,.4f} at the "
                f"reference. Routing saves ${alone - routed:,.4f} ({1 - routed / alone:.0%}) on top of that."
            )
            yield self.promise


def split_batch(batch: Path, config: RouterConfig, route_name: str, out: Path) -> Split:
    """It holds a few lines at a time, and writes no file unless it writes them all."""
    route = _offline_route(config, route_name)
    split = Split(route.router.summary)
    try:
        if any(out.glob("*.jsonl")):  # they could be sent, and paid for, twice
            raise ProberouteError(f"{out} already holds .jsonl files; choose another --out")
        with batch.open("rb") as lines:
            out.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=out) as drafts:
                asyncio.run(_write(route, _read(lines, batch), Path(drafts), split))
                for file in list(Path(drafts).iterdir()):
                    file.replace(out / file.name)
    except OSError as error:
        raise ProberouteError(f"cannot split {batch} into {out}: {error}") from error
    if not split.reasons:
        raise ProberouteError(f"{batch} holds no requests")
    return split


async def _write(route: Route, lines: Iterator[tuple[bytes, Json]], folder: Path, split: Split) -> None:
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        while some := list(islice(lines, REMOTE_BATCH_SIZE)):
            for placed in await asyncio.gather(*(_place(route, *each) for each in some)):
                if placed.file not in files:
                    files[placed.file] = stack.enter_context((folder / f"{placed.file}.jsonl").open("wb"))
                files[placed.file].write(placed.line + b"\n")
                split.add(placed)


def _read(lines: IO[bytes], path: Path) -> Iterator[tuple[bytes, Json]]:
    def refuse(problem: str) -> NoReturn:
        raise ProberouteError(f"{path} line {number}: {problem}") from None

    first_at: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if not (line := line.removeprefix(b"\xef\xbb\xbf").strip()):
            continue
        try:
            item = json.loads(line.decode())
            json.dumps(item, allow_nan=False)  # Python reads NaN, which is no JSON
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)  # without the place, which would say "line 1"
            refuse(f"not valid JSON in UTF-8 ({cause}); a batch file has one request on each line")
        shape = {"custom_id": str, "url": str, "body": dict}
        if not (isinstance(item, dict) and all(isinstance(item.get(key), shape[key]) for key in shape)):
            refuse('give {"custom_id": "...", "method": "POST", "url": "/v1/...", "body": {...}}')
        if (first := first_at.setdefault(item["custom_id"], number)) != number:
            refuse(f"its custom_id is also on line {first}, so their answers could not be told apart")
        yield line, item


async def _place(route: Route, line: bytes, item: Json) -> Placed:
    url = item["url"] if item["url"].startswith("/v1/") else f"/v1{item['url']}"  # Azure's have no /v1
    if (api := _APIS.get(url)) is None:
        return Placed(UNROUTED, line, "not a generation")
    try:
        request = ModelRequest(api, item["body"], "", len(line))
        if route.passes_through(request.model):
            return Placed(
                UNROUTED, line, f"another model, which `{line_that_routes(request.model[:100])}` routes"
            )
        # Nothing will translate the answers back.
        for name, each in route.backends.items():
            if api.name not in each.apis:
                request.translations[name] = "a batch is not translated"
        plan = await route.plan(request)
    except HttpError as refusal:
        return Placed(UNROUTED, line, refusal.code)
    backend = route.backends[plan.backend]
    sent = outgoing(request, backend, backend.deployments[0], None, None, asks_usage=False)
    costs = {each.name: each.cost_usd for each in plan.candidates}
    cost_usd = costs.get(backend.name, _usual_cost_usd(backend, request))
    line = encode_json(item | {"body": json.loads(sent.content)})
    reference_usd = costs.get(route.reference.name, cost_usd)
    return Placed(quote(backend.name, safe=""), line, plan.reason, cost_usd, reference_usd, sent.dropped)


def _usual_cost_usd(backend: Backend, request: ModelRequest) -> float:
    return backend.cost_usd(request, min(backend.mean_output_tokens, request.max_output_tokens or 10**9))


class _Keyless(BackendConfig):
    """No backend is called, so none needs its key."""

    def api_key(self) -> None:
        return None


class _NoPins:
    """In the store's place. State that a request names is then unknown, and goes to the reference."""

    async def find_pins(self, keys: Sequence[str], patience_s: float) -> dict[str, str]:
        return {}


def _offline_route(whole: RouterConfig, name: str) -> Route:
    config, probe = load_route(whole, name)
    if config.learn:
        raise ConfigError(
            f"the route {name} learns, and its probe is in the store; write it to a folder with "
            "`proberoute versions --out`, and give that as the `probe` of a route with `learn: null`"
        )
    single = [each for each in config.backends if not each.samples]
    if config.reference not in (None, *(each.name for each in single)) or not single:
        raise ConfigError(f"the route {name} needs several samples for its reference, and a batch has one")
    if any(each.name.lower() == UNROUTED for each in single):
        raise ConfigError(f"a backend cannot be named {UNROUTED!r} here: that file holds what is not routed")
    config = config.among(single).model_copy(update={"verify": False, "shadow": False})
    router = Router.of(config, probe)
    probe.predict(["Warm up."])  # or a broken encoder would send all to the reference, in silence
    places = {
        each.name: deployments_of(_Keyless.model_construct(**dict(each)), config.faults) for each in single
    }
    backends, queue = backends_of(config, router, places), EncoderQueue(batch_size=REMOTE_BATCH_SIZE)
    return Route(name, config, router, backends, Conversations(cast(Store, _NoPins())), queue)
