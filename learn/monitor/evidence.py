"""Names for what findings are about, and for what is being served."""

import hashlib

import orjson

from proberoute.engine.route import Route
from proberoute.router.config import Learn, RouterConfig, SpotChecks
from proberoute.router.router import Router
from proberoute.router.watching import Subject


def evidence_key(route: Route, settings: Learn | SpotChecks) -> str:
    """The route, its models and its judge. A probe, a price or an address changes no answer's quality."""
    models = {
        each.name: _digest([each.model, each.params, each.samples and each.samples.model_dump()])
        for each in route.config.backends
    }
    judge = settings.judge and (settings.judge.model, settings.judge.params)
    # Labels and learned heads go by the backends' names.
    pool = models if isinstance(settings, Learn) else sorted(set(models.values()))
    return _digest([route.name, pool, models[route.reference.name], judge])


def subject_of(route: Route) -> Subject:
    config, probe = route.config, route.router.probe
    name = _digest([probe.version, config.loss_limit or config.policy.model_dump()])
    return Subject(name, config.loss_limit, 1 - float(probe.held_out.familiar.mean()))


def released_evidence_key(config: RouterConfig, settings: SpotChecks, router: Router) -> str:
    """The name under which version 0.1.0 stored the same findings, so that an upgrade ends no retreat."""
    fields = {"name", "base_url", "model", "head", "price", "params", "samples"}
    backends = [each.model_dump(mode="json", include=fields) for each in config.backends]
    judge = settings.judge and (settings.judge.model, settings.judge.params)
    rest = config.model_dump(mode="json", include={"reference", "policy"}, exclude_defaults=True)
    return _digest(
        [router.probe.version, backends, judge, rest | ({"verify": True} if config.verify else {})]
    )


def _digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]
