"""How often the promise is broken, in worlds where the true loss is known.

python -m benchmarks.promise_simulation
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binomtest

from proberoute.probes.heads import sigmoid
from proberoute.router.policies import Forecast, decide
from proberoute.router.promise import Evidence, keep_quality


@dataclass(frozen=True)
class World:
    abilities: tuple[float, ...]  # the last backend is the reference
    noise: float  # in the predicted log-odds
    flattery: float = 0  # added to the cheap backends' predicted log-odds
    samples: int = 1  # behind each score
    rare_failures: bool = False  # the reference is always right, and the others nearly


WORLDS = {
    "good predictions": World((1, 2), noise=0.3),
    "useless predictions": World((1, 2), noise=5),
    "predictions that flatter the cheap backend": World((1, 2), noise=0.3, flattery=0.7),
    "five backends": World((0, 1, 1.5, 1.8, 2), noise=0.5),
    "a cheap backend just over the limit": World((1.9, 2), noise=0.5),
    "scores from 8 samples": World((1, 2), noise=0.3, samples=8),
    "rare failures": World((4.6, 30), noise=0.3, rare_failures=True),
}


def draw(world: World, prompts: int, random: np.random.Generator) -> tuple[Evidence, np.ndarray]:
    """Evidence, and the true chances behind it."""
    shape = (prompts, len(world.abilities))
    log_odds = np.array(world.abilities) - random.normal(0, 0.8 if world.rare_failures else 1.5, (prompts, 1))
    predicted = log_odds + random.normal(0, world.noise, shape)
    predicted[:, :-1] += world.flattery
    cost_usd = np.geomspace(0.001, 0.01, shape[1]) * random.lognormal(0, 0.5, (prompts, 1))
    everything = np.ones(shape, bool)
    forecast = Forecast(sigmoid(predicted), cost_usd, cost_usd, everything, everything[:, 0], shape[1] - 1)
    score = random.binomial(world.samples, sigmoid(log_odds)) / world.samples
    return Evidence(forecast, score, cost_usd), sigmoid(log_odds)


def simulate(world: World, prompts: int, runs: int, max_loss: float = 0.01) -> tuple[int, float]:
    """The number of runs whose true loss is over the limit, and the mean true saving."""
    random = np.random.default_rng(0)
    population, chances = draw(world, 50_000, random)
    rows, broken, savings = np.arange(len(chances)), 0, []
    for _ in range(runs):
        policy = keep_quality(draw(world, prompts, random)[0], max_loss, np.inf).policy
        chosen = decide(policy, population.forecast)
        broken += (chances[:, -1] - chances[rows, chosen]).mean() > max_loss
        savings.append(1 - population.cost_usd[rows, chosen].mean() / population.cost_usd[:, -1].mean())
    return int(broken), float(np.mean(savings))


if __name__ == "__main__":
    RUNS, SIZES = 400, (300, 1000, 3000)
    print("| world |", " | ".join(f"{size:,} prompts" for size in SIZES), "|\n|---|---|---|---|")
    for name, world in WORLDS.items():
        cells = []
        for size in SIZES:
            broken, saving = simulate(world, size, RUNS)
            low, high = binomtest(broken, RUNS).proportion_ci()
            cells.append(f"{broken / RUNS:.1%} ({100 * low:.1f} to {100 * high:.1f}), saves {saving:.0%}")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
