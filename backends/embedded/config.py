"""The config for a bare `serve`: the two embedded models and the probe trained on them."""

from proberoute.backends.embedded import CHEAP_MODEL, CONTEXT_WINDOW, NOMINAL_PRICES, STRONG_MODEL
from proberoute.probes.shipped import EMBEDDED_COST_WEIGHT, EMBEDDED_PROBE
from proberoute.router.config import BackendConfig, RouterConfig
from proberoute.router.policies import PolicyConfig

NOMINAL_PRICES_NOTE = "Both models run on this machine, so their prices, and the savings, are nominal."


def embedded_config(base_url: str) -> RouterConfig:
    return RouterConfig(
        probe=EMBEDDED_PROBE,
        backends=[
            BackendConfig(
                name=name,
                base_url=base_url,
                model=model,
                price=NOMINAL_PRICES[model],
                context_window=CONTEXT_WINDOW,
                accepts={"images": False, "audio": False, "files": False},
                developer_role=False,
            )
            for name, model in (("cheap", CHEAP_MODEL), ("strong", STRONG_MODEL))
        ],
        reference="strong",
        policy=PolicyConfig(cost_weight=EMBEDDED_COST_WEIGHT),
    )
