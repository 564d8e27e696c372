"""A whole decision over HTTP, beside the paper's full forward pass and XLM-R base, with the same threads.

OMP_NUM_THREADS=2 python -m benchmarks.decision [PROBE] [--tokens 128]

The peers need the torch extra. PROBE, from `train --answers`, switches on `verify` beside the other features.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import psutil
from tokenizers import Tokenizer

from benchmarks.everything_on import everything_on
from benchmarks.public_sets import print_row
from proberoute.probes.checkpoint import DEFAULT_ENCODER, find_checkpoint

ROUNDS = {32: 15, 128: 15, 1000: 3, 20_000: 1}  # of the peers; each round times several decisions
TOGETHER = 32
FOLDER = find_checkpoint(DEFAULT_ENCODER).folder
TOKENIZER = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
WORDS = sorted(token[1:] for token in TOKENIZER.get_vocab() if re.fullmatch("Ġ[a-z]{3,7}", token))


def new_prompt(tokens: int) -> str:
    """Never the same twice, so that no cache can help. Each word is one token."""
    return "Why " + " ".join(random.choices(WORDS, k=tokens - 1))


@contextmanager
def gateway(probe: Path | None) -> Iterator[tuple[str, psutil.Process, float]]:
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "router.yaml")).write_text(
            json.dumps(everything_on("http://127.0.0.1:1/v1", probe))
        )
        command = [sys.executable, "-m", "proberoute", "serve", "--config", config, "--port", "0"]
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as server:
            try:
                url = server.stdout.readline().split()[-1]
                yield url, psutil.Process(server.pid), time.perf_counter() - start
            finally:
                server.terminate()


async def decide_ms(url: str, batches: list[list[str]]) -> list[float]:
    """The time for each batch of simultaneous decisions."""

    async def decide(prompt: str) -> None:
        body = {"model": "auto", "messages": [{"role": "user", "content": prompt}]}
        async with session.post(f"{url}/route", json=body) as reply:
            if not (await reply.json())["candidates"]:
                raise RuntimeError("the encoder did not run")

    times = []
    async with aiohttp.ClientSession() as session:
        for prompts in batches:
            start = time.perf_counter()
            await asyncio.gather(*map(decide, prompts))
            times.append(1000 * (time.perf_counter() - start))
    return times


def forward_ms(model: Any, window: int) -> Callable[[int, int], float]:
    """Peers get token ids, cut to their window: no HTTP, no tokenising and no template."""
    import torch

    def run(tokens: int, prompts: int) -> float:
        ids = torch.randint(100, 40_000, (prompts, min(tokens, window)))
        start = time.perf_counter()
        with torch.inference_mode():
            model(ids)
        return 1000 * (time.perf_counter() - start)

    run(8, 1)
    return run


def print_cpu_time(url: str, process: psutil.Process, paper: Callable[[int, int], float]) -> None:
    """Unlike the clock, this holds on a busy machine, if there is one thread."""
    ours, theirs = [], []
    for _ in range(5):
        start = sum(process.cpu_times()[:2])
        asyncio.run(decide_ms(url, [[new_prompt(128)] for _ in range(10)]))
        ours.append(100 * (sum(process.cpu_times()[:2]) - start))
        start = time.process_time()
        paper(128, 1)
        theirs.append(1000 * (time.process_time() - start))
    ours_ms, theirs_ms = median(ours), median(theirs)
    print(f"\nCPU time at 128 tokens: {ours_ms:.1f} ms, or {1000 / ours_ms:.0f} decisions a second a core.")
    print(f"The paper's way: {theirs_ms:.0f} ms, {theirs_ms / ours_ms:.1f}x.")


def main(probe: Path | None, sizes: list[int]) -> None:
    import torch
    from transformers import AutoModel, AutoModelForCausalLM

    formats = {
        dtype: forward_ms(AutoModelForCausalLM.from_pretrained(FOLDER, dtype=dtype), 8192)
        for dtype in (torch.float32, torch.bfloat16)
    }
    fastest = min(formats, key=lambda dtype: min(formats[dtype](128, 1) for _ in range(2)))
    xlm_r = AutoModel.from_pretrained("FacebookAI/xlm-roberta-base", dtype=torch.float32)
    peers = formats[fastest], forward_ms(xlm_r, 512)

    with gateway(probe) as (url, process, ready_s):
        print(f"{torch.get_num_threads()} thread(s); the paper's way is faster in {fastest}.")
        print_row("tokens", "at once", "proberoute, ms", "the paper's way", "XLM-R base", heading=True)
        for together in (1, TOGETHER):
            for tokens in sizes:
                # A long prompt alone already fills the cores, so there the peers take theirs in turn.
                batch = together if tokens <= 128 else 1
                runs = []
                for _ in range(ROUNDS[tokens] if together == 1 else 1):
                    batches = [
                        [new_prompt(tokens) for _ in range(together)]
                        for _ in range(5 if together == 1 else 3)
                    ]
                    ours = median(asyncio.run(decide_ms(url, batches)))
                    runs.append([ours, *(peer(tokens, batch) * together / batch for peer in peers)])
                ours, *theirs = map(median, zip(*runs, strict=True))
                print_row(
                    f"{tokens:,}",
                    together,
                    f"{ours:,.1f}",
                    *(f"{ms:,.0f} ms, {ms / ours:.1f}x" for ms in theirs),
                )
        print_cpu_time(url, process, peers[0])
        for name, size in (("2 KB", 2000), ("1 MB", 1_000_000)):
            times = asyncio.run(decide_ms(url, [[new_prompt(size // 4)[:size]] for _ in range(9)]))
            print(f"A prompt of {name}: {median(times):.0f} ms.")
        print(f"Ready in {ready_s:.1f} s; {process.memory_info().rss / 1e6:.0f} MB resident at the end.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", type=Path, nargs="?")
    parser.add_argument("--tokens", type=int, nargs="+", choices=ROUNDS, default=list(ROUNDS))
    arguments = parser.parse_args()
    main(arguments.probe, arguments.tokens)
