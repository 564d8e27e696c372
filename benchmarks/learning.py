"""What `learn:` costs and saves over HTTP, against backends and a judge that replay a public table.

python -m benchmarks.learning DATA_FOLDER SET [noisy] [worse] [SEED]

Five sixths of the set are sent once, at `rate: 0.4`, and then the rest. With `worse`, the cheaper
models then lose 20% of their right answers, and the reserved prompts are sent again until it retreats.
"""

import random
import sys
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.learning_replay import LearningGateway, Replay, learning
from benchmarks.public_sets import print_row
from benchmarks.replay_judge import FLAWLESS, NoisyJudge
from proberoute.engine.logs import writing_logs

RATE = 0.4
A_SECOND = 100  # requests between two exchanges with the store
_ROW_EVERY = 1000


def mean_of(values: np.ndarray, of: np.ndarray | None = None) -> str:
    """In percent, with a 95% margin. With `of`, it is the ratio of two sums."""
    of = np.ones(len(values)) if of is None else of
    ratio = values.sum() / of.sum()
    return f"{100 * ratio:.1f} ± {196 * (values - ratio * of).std() / of.mean() / len(of) ** 0.5:.1f}"


async def in_steps(gateway: LearningGateway, prompts: list[str], history: list[np.ndarray]) -> np.ndarray:
    start = len(history)
    for at in range(0, len(prompts), A_SECOND):
        history.append(await gateway.send(prompts[at : at + A_SECOND]))
        if len(history) % (_ROW_EVERY // A_SECOND) == 0 or at + A_SECOND >= len(prompts):
            state, so_far = gateway.monitor.ledger.learning, np.vstack(history)
            net = 1 - gateway.replay.billed_usd / so_far[:, 1].sum()
            doing = "labelling" if state.is_labelling else "watching"
            print_row(
                f"{len(so_far):,}",
                f"{state.labels:,}",
                doing,
                f"{100 * state.saving:.0f}",
                f"{100 * net:.0f}",
            )
    return np.vstack(history[start:])


async def main(data: Path, name: str, options: list[str]) -> None:
    chance = random.Random(next((int(each) for each in options if each.isdigit()), 0))
    replay = Replay(data, name, NoisyJudge() if "noisy" in options else FLAWLESS, chance)
    learned, reserved = replay.split()
    async with learning(replay, RATE) as gateway:
        history: list[np.ndarray] = []
        print_row("requests", "labels", "it is", "% proven", "% saved so far, net", heading=True)
        served_usd, reference_usd, _ = (await in_steps(gateway, learned, history)).T
        labels, learning_usd = gateway.monitor.ledger.learning.labels, replay.billed_usd
        each = (learning_usd - served_usd.sum()) / labels / reference_usd.mean()
        summary = [
            f"While learning: {learning_usd / reference_usd.sum():.2f} times the bill; {labels:,} labels "
            f"at {each:.2f} of its answers each; calls: {dict(replay.calls)}"
        ]
        if "design" not in options:
            served_usd, reference_usd, loss = (await in_steps(gateway, reserved, history)).T
            net = 1 - (replay.billed_usd - learning_usd) / reference_usd.sum()
            summary.append(
                f"On {len(loss):,} new prompts: {mean_of(reference_usd - served_usd, reference_usd)}% saved, "
                f"{100 * net:.1f}% net of labels, and {mean_of(loss)} points lost."
            )
            summary.append(
                break_even(np.vstack(history), replay.billed_usd, 1 - served_usd.sum() / reference_usd.sum())
            )
        print("", *summary, gateway.service.gateway.routes["auto"].router.summary, sep="\n", flush=True)
        if "worse" in options:
            await worse(gateway, reserved, chance)


def break_even(history: np.ndarray, billed_usd: float, saving: float) -> str:
    """The table has run out by then, so this is worked out from the last saving, less 5% for watching."""
    owed = (billed_usd - history[:, 1].sum()) / history[:, 1].mean()
    if owed <= 0:
        return "It has broken even."
    if saving <= 0.05:
        return "It would not break even."
    return f"It would break even at {len(history) + owed / (saving - 0.05):,.0f} requests."


async def worse(gateway: LearningGateway, prompts: list[str], chance: random.Random) -> None:
    gateway.replay.worse, history = 0.2, []
    while not gateway.monitor.is_retreating and len(history) * A_SECOND < 20_000:
        history.append(await gateway.send(chance.choices(prompts, k=A_SECOND)))
    loss = np.vstack(history)[:, 2]
    print(f"With worse models it lost {mean_of(loss)} points, and retreated after {len(loss):,} requests.")


if __name__ == "__main__":
    with writing_logs():
        uvloop.run(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
