"""A backend that is several samples of another, in router.yaml."""

from typing import Any

_OWN_KEYS = ("name", "head", "samples", "params")


def with_inherited_settings(backends: Any) -> Any:
    """Each backend that has `samples` takes its host, model, key and price from the one that it samples."""
    if not isinstance(backends, list):
        return backends
    plain = {
        str(one.get("name")): one for one in backends if isinstance(one, dict) and not one.get("samples")
    }
    return [
        _inheriting(one, plain) if isinstance(one, dict) and one.get("samples") else one for one in backends
    ]


def _inheriting(backend: dict[str, Any], plain: dict[str, dict[str, Any]]) -> dict[str, Any]:
    where, samples = f"backend {backend.get('name')!r}", backend["samples"]
    if not isinstance(samples, dict) or "of" not in samples:
        raise ValueError(f"{where}: write `samples: {{of: BACKEND, count: 5}}`")
    if (base := plain.get(str(samples["of"]))) is None:
        raise ValueError(f"{where}: samples.of must be a backend with no `samples`: {', '.join(plain)}")
    if extra := [str(key) for key in backend if key not in _OWN_KEYS]:
        raise ValueError(f"{where} takes {' and '.join(extra)} from {base.get('name')!r}; set it there")

    def merged(key: str, own: Any) -> Any:
        inherited = base.get(key, {})
        return inherited | own if isinstance(inherited, dict) and isinstance(own, dict) else own

    settings = {"head": None, "apis": ["chat"], "accepts": merged("accepts", {"n": False})}
    return base | settings | backend | {"params": merged("params", backend.get("params", {}))}
