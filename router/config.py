"""router.yaml."""

import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from proberoute.probes.engines.vllm import EncoderServer
from proberoute.probes.error_types import Sampling
from proberoute.probes.errors import ConfigError, describe_invalid
from proberoute.probes.names import Name
from proberoute.router.keys import KeyConfig
from proberoute.router.known import ApiName, Auth, Feature, Host, known_host
from proberoute.router.policies import PolicyConfig
from proberoute.router.prices import Price, backend_price, look_up_context_window
from proberoute.router.settings import (
    BaseUrl,
    KeyVariable,
    PlainName,
    Settings,
    check_url,
    read_key,
    read_yaml,
)
from proberoute.router.store_config import Cap, CapsConfig, CaptureConfig, StoreConfig

AUTO = "auto"  # the model name that asks for routing
_NEEDS_A_LIMIT = "learn needs the policy max_quality_loss, since that is what it proves"
ENCODER_KEY_VARIABLE = "PROBEROUTE_ENCODER_API_KEY"
_Settings = TypeVar("_Settings", bound=Settings)


class DeploymentConfig(Settings):
    """Another place that serves a backend's model."""

    base_url: BaseUrl | None = None  # None: the backend's own, with another key
    api_key_env: KeyVariable | None = None
    auth: Auth | None = None
    model: str | None = Field(default=None, min_length=1)  # None: its id there is the same


class BackendConfig(Settings):
    name: str
    base_url: BaseUrl
    model: str = Field(min_length=1)
    head: Name | None = None  # None: the head with this backend's name
    price: Price | None = None
    samples: Sampling | None = None  # None: one call
    deployments: list[DeploymentConfig] = []
    timeout_s: PositiveFloat = 900  # the longest silence; some models think for minutes

    # Left out, each of these is what a well-known host or model needs.
    api_key_env: KeyVariable | None = None
    auth: Auth | None = None
    apis: list[ApiName] | None = Field(default=None, min_length=1)
    context_window: PositiveInt | None = None
    accepts: dict[Feature, bool] = {}
    stream_usage: bool | None = None
    max_tool_id_length: int | None = Field(default=None, ge=8)

    params: dict[str, JsonValue] = {}
    rename: dict[str, str] = {}
    drop: list[str] = []
    developer_role: bool = True  # False: sent as `system`
    reasoning_history: Literal["keep", "strip", "require"] = "keep"

    @field_validator("name")
    @classmethod
    def _fits_a_header(cls, name: str) -> str:
        if name == AUTO or not re.fullmatch(r"[!-~]([ -~]{0,126}[!-~])?", name):
            raise ValueError(f"give up to 128 printable ASCII characters, other than {AUTO!r}")
        return name

    @model_validator(mode="after")
    def _leaves_the_request_whole(self) -> Self:
        changed = {*self.params, *self.rename, *self.rename.values(), *self.drop}
        if fixed := changed & {"model", "messages", "input", "stream"}:
            raise ValueError(f"params, rename and drop cannot change {' or '.join(sorted(fixed))}")
        return self

    @property
    def calls(self) -> int:
        return self.samples.count if self.samples else 1

    @property
    def places(self) -> list[Self]:
        """This backend as each of its deployments serves it. Its key goes to no other host."""
        places = [self]
        for each in self.deployments:
            is_elsewhere = (
                each.base_url and urlsplit(each.base_url).hostname != urlsplit(self.base_url).hostname
            )
            unset = dict.fromkeys(("api_key_env", "auth")) if is_elsewhere else {}
            places.append(self.model_copy(update=unset | each.model_dump(exclude_none=True)))
        return places

    @property
    def host(self) -> Host:
        return known_host(self.base_url)

    def resolved_price(self) -> Price:
        try:
            return backend_price(self.model, self.base_url, self.price, self.params)
        except ConfigError as error:
            raise ConfigError(f"backend {self.name!r}: {error}") from None

    def resolved_context_window(self) -> int | None:
        return self.context_window or look_up_context_window(self.model, self.base_url)

    def resolved_key_env(self) -> str | None:
        return self.api_key_env or self.host.api_key_env

    def api_key(self) -> str | None:
        return read_key(self.resolved_key_env(), f"backend {self.name!r}")


def _sampling(backend: dict[str, Any], plain: dict[str, dict[str, Any]]) -> dict[str, Any]:
    where, samples = f"backend {backend.get('name')!r}", backend["samples"]
    if not isinstance(samples, dict) or "of" not in samples:
        raise ValueError(f"{where}: write `samples: {{of: BACKEND, count: 5}}`")
    if (base := plain.get(str(samples["of"]))) is None:
        raise ValueError(f"{where}: samples.of must be a backend with no `samples`: {', '.join(plain)}")
    if extra := [str(key) for key in backend if key not in ("name", "head", "samples", "params")]:
        raise ValueError(f"{where} takes {' and '.join(extra)} from {base.get('name')!r}; set it there")

    def merged(key: str, own: Any) -> Any:
        inherited = base.get(key, {})
        return inherited | own if isinstance(inherited, dict) and isinstance(own, dict) else own

    settings = {"head": None, "apis": ["chat"], "accepts": merged("accepts", {"n": False})}
    return base | settings | backend | {"params": merged("params", backend.get("params", {}))}


class EncoderConfig(Settings):
    """A vLLM pooling server that runs the encoder."""

    base_url: BaseUrl
    api_key_env: KeyVariable | None = None

    def server(self, timeout_s: float) -> EncoderServer:
        return EncoderServer(self.base_url, timeout_s, read_key(self.api_key_env, "the encoder"))


def encoder_server(url: str | None) -> EncoderServer | None:
    """What `--encoder-url` means. Nobody waits on a batch job, so it is patient."""
    if url is None:
        return None
    variable = ENCODER_KEY_VARIABLE if os.environ.get(ENCODER_KEY_VARIABLE) else None
    check_url(url, "--encoder-url")
    return EncoderConfig(base_url=url, api_key_env=variable).server(timeout_s=120)


class Limits(Settings):
    max_body_mb: PositiveFloat = 64  # after decompression
    max_nesting: int = Field(default=200, ge=8, le=500)
    max_in_flight: PositiveInt = 8000
    requests_per_minute: PositiveInt = 600_000  # for each client key
    encoder_queue: PositiveInt = 64
    encoder_timeout_s: PositiveFloat = 10


class Faults(Settings):
    fall_back_to_weaker: bool = False
    skip_after_failures: PositiveInt = 5
    skip_for_s: PositiveFloat = 10
    heartbeat_s: PositiveFloat = 10
    drain_s: PositiveFloat = 600


class Learn(Settings):
    daily_cap_usd: PositiveFloat  # for all replicas, and all routes that inherit it, by the UTC day
    rate: float = Field(default=0.4, gt=0, le=1)  # the largest share of requests to label
    judge: BackendConfig | None = None  # None: the reference


class SpotChecks(Settings):
    daily_cap_usd: PositiveFloat
    rate: float | None = Field(default=None, gt=0, le=1)  # None: paced by the bill, and by signs of trouble
    judge: BackendConfig | None = None  # None: the reference
    retreat: bool = True  # False: only alert


class LossHeader(Settings):
    """The loss limits that a request may ask for."""

    min: float = Field(default=0, ge=0, le=1)
    max: float | None = Field(default=None, ge=0, le=1)  # None: the policy's own, so only stricter ones


def _require_backend(key: str, name: str | None, names: list[str]) -> None:
    if name is not None and name not in names:
        raise ValueError(f"{key}: no backend is named {name!r}; choose from {', '.join(names)}")


class RouteSettings(Settings):
    """What the top level sets for every route, and what a route may set for itself."""

    models: list[Annotated[str, Field(min_length=1)]] = []  # names that ask for it; never inherited
    probe: Path | None = None  # None: the starter probe
    reference: str | None = None  # None: the most accurate backend
    passthrough: str | None = None  # None: other models are a 404
    policy: PolicyConfig = PolicyConfig()
    shadow: bool = False  # the reference answers, and routing's choice is only recorded
    verify: bool | None = None  # False: one call a request. None: plans are used when the probe has them
    max_wait_s: PositiveFloat = 30  # the most that drafts and their checks may add to a request
    loss_header: LossHeader = LossHeader()
    learn: Learn | None = None  # None: off, as is the next
    spot_checks: SpotChecks | None = None  # unused beside `learn`, whose labels are spot checks too


class RouteConfig(RouteSettings):
    backends: list[str] | None = Field(default=None, min_length=1)  # None: all that its probe knows


class RouterConfig(RouteSettings):
    backends: list[BackendConfig] = Field(min_length=1)
    encoder: EncoderConfig | None = None  # None: it runs in this process
    limits: Limits = Limits()
    faults: Faults = Faults()
    store: StoreConfig = StoreConfig()
    capture: CaptureConfig = CaptureConfig()
    caps: CapsConfig = CapsConfig()
    routes: dict[PlainName, RouteConfig] = {}
    keys: dict[PlainName, KeyConfig] = {}

    @field_validator("routes", "keys", mode="before")
    @classmethod
    def _may_list_none(cls, listed: object) -> object:
        return {} if listed is None else listed

    @field_validator("backends", mode="before")
    @classmethod
    def _samples_inherit(cls, backends: object) -> object:
        """A backend that has `samples` takes its host, model, key and price from the one that it samples."""
        if not isinstance(backends, list):
            return backends
        plain = {
            str(one.get("name")): one for one in backends if isinstance(one, dict) and not one.get("samples")
        }
        return [
            _sampling(one, plain) if isinstance(one, dict) and one.get("samples") else one for one in backends
        ]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = [backend.name for backend in self.backends]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"two backends are named {min(repeated)!r}")
        if taken := self.routes.keys() & {AUTO, *names}:
            owner = "the top level" if min(taken) == AUTO else "a backend"
            raise ValueError(f"routes: {min(taken)!r} already names {owner}; choose another name")
        self._check_route(self, names)
        listed_by = dict.fromkeys(self.models, AUTO)
        for name, route in self.routes.items():
            try:
                for backend in route.backends or ():
                    _require_backend("backends", backend, names)
                self.of_route(name)._check_route(route, route.backends or names)
            except ValueError as error:
                raise ValueError(f"routes.{name}: {error}") from None
            for model in route.models:
                if listed_by.setdefault(model, name) != name:
                    raise ValueError(f"the routes {listed_by[model]} and {name} both list {model!r}")
        if taken := listed_by.keys() & {AUTO, *names, *self.routes}:
            raise ValueError(f"models: {min(taken)!r} already names a backend or a route")
        return self

    @model_validator(mode="after")
    def _keys_have_their_routes(self) -> Self:
        if "total" in self.keys:
            raise ValueError("keys: 'total' names the cap on all keys together; choose another name")
        for name, key in self.keys.items():
            if key.route not in (None, *self.route_names):
                known = ", ".join(self.route_names)
                raise ValueError(f"keys.{name}: no route is named {key.route!r}; choose from {known}")
        return self

    def _check_route(self, own: RouteSettings, backends: list[str]) -> None:
        _require_backend("reference", own.reference, backends)
        _require_backend("passthrough", own.passthrough, backends)
        if self.learn and self.loss_limit is None:
            raise ValueError(_NEEDS_A_LIMIT)
        if self.loss_header != LossHeader() and self.loss_limit is None:
            raise ValueError("loss_header needs the policy max_quality_loss")
        if self.loss_limit is not None and self.loss_header.min > self.loosest_loss_limit:
            raise ValueError(f"loss_header.min is above its max, {self.loosest_loss_limit:g}")

    @property
    def route_names(self) -> list[str]:
        return [AUTO, *self.routes]

    def of_route(self, name: str) -> Self:
        """A route's settings as a whole config: the top level's, but for what the route names."""
        if name == AUTO:
            return self.model_copy(update={"routes": {}, "keys": {}})
        if name not in self.routes:
            raise ConfigError(f"no route is named {name!r}; choose from {', '.join(self.route_names)}")
        route = self.routes[name]
        named = route.model_fields_set | {"models"}
        if "policy" in named:  # a range of limits that was set around another policy could loosen this one
            named.add("loss_header")
        own = {key: getattr(route, key) for key in named - {"backends"}}
        pool = [each for each in self.backends if route.backends is None or each.name in route.backends]
        return self.model_copy(update=own | {"routes": {}, "keys": {}}).among(pool)

    def routes_sharing_cap(self, name: str) -> list[str]:
        """The routes that inherit the same `learn` or `spot_checks` share its daily cap."""
        settings = self.of_route(name).labelling
        return [each for each in self.route_names if self.of_route(each).labelling is settings]

    def among(self, backends: list[BackendConfig]) -> Self:
        """With only these backends. A `reference` or `passthrough` that is not one of them is unset."""
        names = {each.name for each in backends}
        gone = [key for key in ("reference", "passthrough") if getattr(self, key) not in names]
        return self.model_copy(update={"backends": backends, **dict.fromkeys(gone)})

    def learning(self, daily_cap_usd: float) -> Self:
        """As `--learn` leaves it."""
        if not 0 < daily_cap_usd < math.inf:
            raise ConfigError("--learn takes the most that labels may cost a day, in USD, such as 5")
        learn = Learn.model_validate(dict(self.learn or ()) | {"daily_cap_usd": daily_cap_usd})
        config = self.model_copy(update={"learn": learn})
        if any(each.learn and each.loss_limit is None for each in map(config.of_route, config.route_names)):
            raise ConfigError(f"--{_NEEDS_A_LIMIT}")
        return config

    @property
    def text_days(self) -> float:
        """For how long sampled prompts and answers are kept."""
        return min(self.capture.keep_days, self.store.keep_days)

    @property
    def labelling(self) -> Learn | SpotChecks | None:
        return self.learn or self.spot_checks

    @property
    def loss_limit(self) -> float | None:
        """None under a policy that has none."""
        return self.policy.loss_limit if self.policy.has_loss_limit else None

    @property
    def loosest_loss_limit(self) -> float:
        return self.policy.loss_limit if self.loss_header.max is None else self.loss_header.max


def load_config(path: Path) -> RouterConfig:
    settings = read_yaml(path)
    config = parse_config(settings, str(path))
    routes = {name: _beside(path, route, "probe") for name, route in config.routes.items()}
    keys = {name: _beside(path, key, "key_file") for name, key in config.keys.items()}
    has_caps = config.caps != CapsConfig() or any(key.caps != Cap() for key in keys.values())
    backends = [(backend.base_url, backend.model) for backend in config.backends]
    store = config.store.of_file(path, backends, settings if has_caps else None)
    return _beside(path, config, "probe").model_copy(update={"routes": routes, "keys": keys, "store": store})


def _beside(config: Path, section: _Settings, key: str) -> _Settings:
    """A relative path starts at the config's folder."""
    path = getattr(section, key)
    return section.model_copy(update={key: config.parent / path.expanduser()}) if path else section


def parse_config(settings: dict[str, Any], source: str) -> RouterConfig:
    try:
        return RouterConfig.model_validate(settings)
    except ValidationError as error:
        problems = describe_invalid(error).replace("Extra inputs are not permitted", "unknown key")
        raise ConfigError(f"{source}: {problems}") from error
