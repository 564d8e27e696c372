"""The FastAPI application: every endpoint but the generations, which it only describes."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from proberoute.backends.apis import CHAT, MESSAGES, RESPONSES
from proberoute.backends.errors import HttpError
from proberoute.server import schemas
from proberoute.server.exchange import Exchange
from proberoute.server.feedback import show_request, take_feedback
from proberoute.server.gate import DOCS_FILES, PAGE_FILES
from proberoute.server.gateway import Gateway
from proberoute.server.page.endpoints import PRIVATE_HEADERS, UsageReply, asset, usage_json
from proberoute.server.side_calls import SIDE_CALLS, SideCall, relay_side_call

_GENERATIONS = {
    CHAT: "OpenAI's Chat Completions",
    RESPONSES: "OpenAI's Responses",
    MESSAGES: "Anthropic's Messages",
}
_KEY_SCHEME = {"type": "http", "scheme": "bearer", "description": "A client key, if the gateway has any."}

api = APIRouter(responses={"4XX": {"model": schemas.ErrorReply}, "5XX": {"model": schemas.ErrorReply}})


def create_app() -> FastAPI:
    """It stands behind the Service, which puts the `gateway` and the `exchange` in each request's scope."""
    app = FastAPIOffline(
        title="proberoute",
        summary="Send each prompt to the cheapest model that can answer it.",
        version=version("proberoute"),
        routes=list(api.routes),
        redoc_url=None,
        static_url=DOCS_FILES,
        redirect_slashes=False,
        exception_handlers={HTTPException: _refuse_unknown, Exception: _leave_to_the_service},
    )
    describe = app.openapi

    def describe_all() -> dict[str, Any]:
        schema = describe()
        schema["components"]["securitySchemes"], schema["security"] = {"key": _KEY_SCHEME}, [{"key": []}, {}]
        responses = schema["paths"]["/v1/route"]["post"]["responses"] | {
            "200": {"description": "The answer."}
        }
        generations = {
            f"/v1{each.path}": {"post": schemas.generation(each, summary) | {"responses": responses}}
            for each, summary in _GENERATIONS.items()
        }
        return schema | {"paths": generations | schema["paths"]}

    app.openapi = describe_all  # type: ignore[method-assign]
    return app


class AlreadySent(Response):
    """A backend's bytes go straight to the exchange, so FastAPI has nothing left to send."""

    def __init__(self) -> None:
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pass


def _parts(request: Request) -> tuple[Gateway, Exchange]:
    return request.scope["gateway"], request.scope["exchange"]


@api.post("/v1/route", tags=["Routing"], openapi_extra=schemas.generation_body(CHAT))
async def route(request: Request) -> schemas.RouteReply:
    """The plan for a chat request, with each backend's predicted success and cost. No backend is called."""
    gateway, exchange = _parts(request)
    return schemas.RouteReply.of(*await gateway.explain(exchange))


@api.post("/v1/feedback", tags=["Routing"], openapi_extra=schemas.body_of(schemas.Feedback))
async def feedback(request: Request) -> schemas.Feedback:
    """Score an answer. It returns once the score is stored, with the request's own id."""
    gateway, exchange = _parts(request)
    given = await exchange.read_json(lambda body, _: schemas.Feedback.of(body))
    return await take_feedback(gateway.store, gateway.metrics.store, exchange.client, given)


@api.get("/v1/requests/{given_id:path}", tags=["Routing"], response_model=schemas.RequestRecord)
async def stored_request(request: Request, given_id: str) -> dict[str, Any]:
    """A request's stored plan and outcome, by its `x-proberoute-request-id` or the `id` in its reply."""
    gateway, exchange = _parts(request)
    return await show_request(gateway.store, exchange.client, given_id)


@api.get("/v1/models", tags=["Routing"])
async def models(request: Request) -> schemas.ModelList:
    """The names that a request may give as its `model`."""
    gateway, exchange = _parts(request)
    names = gateway.model_names(exchange)
    return schemas.ModelList(data=[*map(schemas.ModelEntry.of, names)], first_id=names[0], last_id=names[-1])


@api.get("/v1/models/{name:path}", tags=["Routing"])
async def model(request: Request, name: str) -> schemas.ModelEntry:
    """One model, or a 404 if it is not served."""
    gateway, exchange = _parts(request)
    route = gateway.route_for(exchange, name)
    if gateway.may_pass_through(exchange):  # or else any other name is routed
        route.named_by(name)
    return schemas.ModelEntry.of(name)


@api.get("/v1/usage", tags=["Operations"], response_model=UsageReply)
async def usage(request: Request, since: str | None = None, until: str | None = None) -> Response:
    """What routing saved and lost. `since` and `until` take an age (12h, 7d) or a UTC time (2027-01-31)."""
    return Response(
        await usage_json(*_parts(request), since, until), 200, PRIVATE_HEADERS, "application/json"
    )


@api.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
@api.get(PAGE_FILES + "{name}", include_in_schema=False)
async def page(request: Request) -> Response:
    return asset(request.path_params.get("name", "index.html"))


@api.get("/metrics", tags=["Operations"], response_class=Response)
async def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    gateway, _ = _parts(request)
    return Response(await gateway.metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def health() -> schemas.Health:
    """Needs no key. The port opens once the encoder has run; a backend's outage is no reason to leave."""
    return schemas.Health()


for _path in ("/healthz", "/readyz"):
    api.get(_path, tags=["Operations"], name=_path[1:])(health)
    api.head(_path, include_in_schema=False)(health)


def _add_side_call(side: SideCall) -> None:
    extra = schemas.stored_id_parameter() if "{" in side.path else None

    @api.api_route(
        f"/v1{side.path}",
        methods=[side.method],
        summary=side.summary,
        tags=["Passed on"],
        openapi_extra=extra,
    )
    async def side_call(request: Request) -> Response:
        await relay_side_call(side, *_parts(request), request.path_params.get("stored_id"))
        return AlreadySent()


for _side in SIDE_CALLS:
    _add_side_call(_side)


async def _leave_to_the_service(request: Request, error: Exception) -> Response:
    """FastAPI would send a 500 of its own."""
    raise error


def wrong_method(allowed: str) -> HttpError:
    return HttpError(405, "method_not_allowed", f"use {allowed}", headers=[(b"allow", allowed.encode())])


async def _refuse_unknown(request: Request, error: HTTPException) -> Response:
    if error.status_code == 405 and (allow := (error.headers or {}).get("Allow")):
        raise wrong_method(allow)
    raise HttpError(404, "unknown_url", f"the gateway does not serve {request.scope['exchange'].path[:100]}")
