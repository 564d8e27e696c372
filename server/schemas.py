"""The shapes of the gateway's own endpoints, from which /openapi.json is made."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, create_model

from proberoute.backends.apis.api import Api
from proberoute.backends.client import Json
from proberoute.backends.errors import HttpError
from proberoute.router.config import AUTO
from proberoute.router.plan import Candidate, Plan, Step
from proberoute.store.schema import requests

EXAMPLE_QUESTION = "What is the capital of France?"


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    """OpenAI's error object. On /v1/messages it also has Anthropic's `"type": "error"`."""

    error: ErrorDetail


class RouteReply(BaseModel):
    route: str
    backend: str = Field(description="The backend that is asked first.")
    reason: str
    steps: list[Step] = Field(description="The first always runs; the others only if it is not delivered.")
    fallbacks: list[str] = Field(description="Asked in turn once a step has failed.")
    candidates: list[Candidate] = Field(description="Empty when the encoder did not run.")
    accept_from: float | None = Field(description="The least chance of being right that keeps a draft.")
    scored_text: str = Field(description="After the instructions, if the probe reads those.")

    @classmethod
    def of(cls, route: str, plan: Plan, scored_text: str) -> Self:
        return cls(
            route=route,
            backend=plan.backend,
            reason=plan.reason,
            steps=list(plan.steps),
            fallbacks=list(plan.fallbacks),
            candidates=list(plan.candidates),
            accept_from=plan.accept_from,
            scored_text=scored_text.encode(errors="replace").decode(),
        )


class Feedback(BaseModel):
    id: Annotated[
        str, Field(min_length=1, description="a reply's x-proberoute-request-id, or the `id` in its body")
    ]
    score: Annotated[float, Field(ge=0, le=1, strict=True, description="a number from 0 to 1")]

    @classmethod
    def of(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            message = f"`{name}` must be {cls.model_fields[name].description}"
            raise HttpError(400, "invalid_request", message, name) from None


class ModelEntry(BaseModel):
    """With the fields of both OpenAI's and Anthropic's listings."""

    id: str
    display_name: str
    object: Literal["model"] = "model"
    type: Literal["model"] = "model"
    created: int = 0
    created_at: str = "1970-01-01T00:00:00Z"
    owned_by: str = "proberoute"

    @classmethod
    def of(cls, name: str) -> Self:
        return cls(id=name, display_name=name)


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelEntry]
    has_more: bool = False
    first_id: str
    last_id: str


class Health(BaseModel):
    status: Literal["ok"] = "ok"


RECORD_TIMES = ("time", "scored_at", "expires")
_RECORD_TYPES: dict[str, Any] = dict.fromkeys(RECORD_TIMES, datetime) | {"candidates": list[Candidate]}
_RECORD_TYPES |= {"plan": list[Step], "steps": list[dict[str, Any]]}
_RECORD_FIELDS: dict[str, Any] = {
    str(column.name): (_RECORD_TYPES.get(column.name) or column.type.python_type) | None
    for column in requests.c
}
RequestRecord = create_model("RequestRecord", **_RECORD_FIELDS)


def body_of(model: type[BaseModel]) -> Json:
    """Bodies are read within the gateway's limits, not by FastAPI, so it must be told their shapes."""
    return _json_body(model.model_json_schema())


def generation(api: Api, summary: str) -> Json:
    """Its OpenAPI operation, less the responses."""
    text = "Routes and forwards, plain or streamed. The `x-proberoute-*` headers say who answered, and why."
    names = {"tags": ["Generate"], "operationId": api.name, "summary": summary, "description": text}
    return names | generation_body(api)


def generation_body(api: Api) -> Json:
    example: Json = {"model": AUTO, api.history_field: [{"role": "user", "content": EXAMPLE_QUESTION}]}
    example |= {"max_tokens": 1000} if api.name == "messages" else {}
    description = "The provider's own body. Fields that the gateway does not know are passed on."
    return _json_body({"type": "object", "description": description, "example": example})


def stored_id_parameter() -> Json:
    return {
        "parameters": [{"name": "stored_id", "in": "path", "required": True, "schema": {"type": "string"}}]
    }


def _json_body(schema: Json) -> Json:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
