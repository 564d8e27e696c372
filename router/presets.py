"""The config for `serve --cheap MODEL --strong MODEL`."""

import os
from collections.abc import Collection
from typing import Any, get_args
from urllib.parse import urlsplit

import yaml

from proberoute.probes.errors import ConfigError
from proberoute.router.config import RouterConfig, parse_config
from proberoute.router.known import UNKNOWN_HOST, ApiName, is_loopback, known_host, makers_url
from proberoute.router.prices import list_price
from proberoute.router.settings import check_url

KEY_VARIABLE = "PROBEROUTE_BACKEND_API_KEY"


def pair_config(
    cheap: str, strong: str, base_url: str | None = None, missing: Collection[str] = ()
) -> RouterConfig:
    """Two models under the starter probe. Other models pass through to the strong one's host.

    An unknown host is taken to serve every API but the `missing` ones.
    """
    if base_url:
        check_url(base_url, "--base-url")
    backends = [_backend("cheap", cheap, base_url), _backend("strong", strong, base_url)]
    settings = {"backends": backends, "reference": "strong", "passthrough": "strong"}
    if unpriced := [each for each in backends if not list_price(each["model"], each["base_url"])]:
        for backend in unpriced:
            backend["price"] = {"input": "?", "output": "?"}
        raise ConfigError(
            f"no price is known for {' or '.join(repr(each['model']) for each in unpriced)}. Save this as "
            "router.yaml, fill in USD a million tokens, and run `proberoute serve --config router.yaml`:\n\n"
            + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=60).rstrip()
        )
    for backend in backends:
        if known_host(backend["base_url"]) is UNKNOWN_HOST:
            backend["apis"] = [api for api in get_args(ApiName) if api not in missing]
    config = parse_config(settings, "--cheap and --strong")
    return config.model_copy(update={"store": config.store.of_models(cheap, strong, base_url)})


def missing_key_note(config: RouterConfig) -> str | None:
    if all(backend.resolved_key_env() for backend in config.backends):
        return None
    return f"If --base-url needs a key, set {KEY_VARIABLE}."


def _backend(name: str, model: str, base_url: str | None) -> dict[str, Any]:
    url = base_url or makers_url(model)
    if url is None:
        raise ConfigError(f"--{name}: it is not known where {model!r} is served; give --base-url")
    backend: dict[str, Any] = {"name": name, "base_url": url, "model": model}
    if known_host(url) is UNKNOWN_HOST and (variable := _key_variable(model, url)):
        backend["api_key_env"] = variable
    return backend


def _key_variable(model: str, url: str) -> str | None:
    """A maker's key may go to a proxy on this machine, but never to another's host."""
    is_here = is_loopback(urlsplit(url).hostname or "")
    makers = known_host(makers_url(model) or "").api_key_env if is_here else None
    return next((name for name in (KEY_VARIABLE, makers) if name and os.environ.get(name)), None)
