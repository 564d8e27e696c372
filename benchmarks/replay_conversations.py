"""The saving that the gateway reports on conversations, beside the true one, where backends cache prompts.

python -m benchmarks.replay_conversations DATA_FOLDER PROBES_FOLDER

The true saving comes from the backends' own bills: once for the routed conversations, and once for the same
ones held with the reference alone, from an empty cache.
"""

import json
import random
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.public_sets import cell, print_row
from benchmarks.replay_gateway import Backends, Json, Running, Table, gateway, reserved_table

CONVERSATIONS, TURNS, TOOL_CALLS = 150, 5, 4
CACHED_SHARE = 0.1  # of the price of a fresh token
SMALLEST_CACHED = 1024
# About 3,000 tokens. They must read as prose, or the gateway would score them as part of the question.
DOCUMENTS = "The town lies on the river, and its old market is known for wool. " * 180
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


class CachingBackends(Backends):
    """Each model remembers every beginning of a conversation that it has read, to the end of a message."""

    def __init__(self, table: Table, caching: set[str]) -> None:
        super().__init__(table, random.Random(0))
        self._caching, self._read, self.billed_usd = caching, set(), 0.0

    def answer(self, body: Json) -> tuple[Json, Json]:
        model, messages = body["model"], body["messages"]
        key, tokens, cached = hash(model), 0, 0
        for text in map(json.dumps, messages):
            key, tokens = hash((key, text)), tokens + len(text) // 4
            if key in self._read and tokens >= SMALLEST_CACHED and model in self._caching:
                cached = tokens
            self._read.add(key)

        column = self.table.router.names.index(model)
        length = int(self.table.output_tokens[int(body["user"]), column])
        message: Json = {"content": "say " * length}
        if body.get("tools") and sum(each["role"] == "tool" for each in messages) < TOOL_CALLS:
            function = {"name": "look_up", "arguments": "{}"}
            message["tool_calls"] = [{"id": uuid.uuid4().hex, "type": "function", "function": function}]
        price = self.table.router.prices[column]
        self.billed_usd += (
            (tokens - cached * (1 - CACHED_SHARE)) * price.input + length * price.output
        ) / 1e6
        details = {"cached_tokens": cached}
        return message, {
            "prompt_tokens": tokens,
            "completion_tokens": length,
            "prompt_tokens_details": details,
        }


def filler(tokens: int, chance: random.Random) -> str:
    return " ".join(f"w{chance.randrange(100):02}" for _ in range(tokens))


def turns_of(kind: str, table: Table, chance: random.Random) -> Iterator[tuple[int, list[Json]]]:
    """Each row that is asked, and the messages that ask it."""
    for row in chance.sample(range(len(table.results)), TURNS if kind == "multi-turn" else 1):
        question = table.results.prompts.texts[row]
        if kind == "retrieval":
            question = f"<documents>{DOCUMENTS}</documents>\n\n{question}"
        yield row, [{"role": "user", "content": question}]


async def converse(running: Running, kind: str, table: Table, seed: int, model: str) -> list[dict[str, str]]:
    chance, notes = random.Random(seed), []
    history: list[Json] = [{"role": "system", "content": filler(2000, random.Random(0))}]  # one for all
    fields = {"model": model} | ({"tools": TOOLS} if kind == "tool loop" else {})
    for row, new in turns_of(kind, table, chance):
        while new:
            message, note = await running.ask(row, [*history, *new], **fields)
            history, notes = [*history, *new, message], [*notes, note]
            calls = message.get("tool_calls", [])
            new = [
                {"role": "tool", "tool_call_id": each["id"], "content": filler(1000, chance)}
                for each in calls
            ]
    return notes


async def bills(table: Table, kind: str, caching: set[str], model: str) -> np.ndarray:
    """For each conversation: dollars billed, reported as spent and as saved; cheap requests, and all."""
    backends, rows = CachingBackends(table, caching), []
    async with gateway(backends, None, dict.fromkeys(caching, CACHED_SHARE)) as running:
        for seed in range(1, CONVERSATIONS + 1):
            before, notes = backends.billed_usd, await converse(running, kind, table, seed, model)
            reported = (sum(float(note[name]) for note in notes) for name in ("cost-usd", "saving-usd"))
            cheap = sum(note["backend"] != table.reference for note in notes)
            rows.append([backends.billed_usd - before, *reported, cheap, len(notes)])
    return np.array(rows)


async def main(table: Table) -> None:
    draws = np.vstack(
        [
            np.arange(CONVERSATIONS),
            np.random.default_rng(0).integers(CONVERSATIONS, size=(1000, CONVERSATIONS)),
        ]
    )
    print_row(
        "conversations",
        "who caches",
        "% sent cheap",
        "% truly saved",
        "% reported",
        "reported less true",
        heading=True,
    )
    for kind in ("multi-turn", "retrieval", "tool loop"):
        alone = (await bills(table, kind, {table.reference}, table.reference))[draws, 0].sum(axis=1)
        for who, caching in {"all": set(table.router.names), "the reference": {table.reference}}.items():
            billed, spent, saved, cheap, sent = (
                (await bills(table, kind, caching, "auto"))[draws].sum(axis=1).T
            )
            assert np.allclose(spent, billed, rtol=1e-4), "the gateway's dollars are not the backends'"
            true, reported = 1 - billed / alone, saved / (saved + spent)
            print_row(
                kind,
                who,
                cell(cheap / sent),
                *(cell(each, digits=1) for each in (true, reported, reported - true)),
            )


if __name__ == "__main__":
    uvloop.run(main(reserved_table(Path(sys.argv[1]), Path(sys.argv[2]), "mmlu-pro")))
