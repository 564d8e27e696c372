"""The embedded models over HTTP, in their own process's CPU time, and their score on the quiz.

OMP_NUM_THREADS=1 python -m benchmarks.embedded [--long 7000]

To compare with another version, put its src/ on PYTHONPATH.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import psutil

from proberoute.backends.embedded import REVISIONS
from proberoute.backends.embedded.launch import embedded_models
from scripts.quiz.generate import generate_prompts
from scripts.quiz.grade import grade

QUIZ = generate_prompts(100, seed=7).to_dicts()  # the shipped probe learned from seed 0


def measure(model: str, long_tokens: int) -> None:
    with embedded_models([model]) as base_url, ThreadPoolExecutor(16) as pool:
        client = openai.OpenAI(base_url=base_url, api_key="none", timeout=3600)
        (child,) = psutil.Process().children()
        print(
            f"{model}: ready after {sum(child.cpu_times()[:2]):.1f} s, {child.memory_info().rss / 1e6:.0f} MB"
        )

        def ask(prompt: str, max_tokens: int) -> openai.types.chat.ChatCompletion:
            messages = [{"role": "user", "content": prompt}]
            return client.chat.completions.create(model=model, messages=messages, max_tokens=max_tokens)

        def timed(what: str, prompts: list[str], max_tokens: int) -> list[str]:
            start = sum(child.cpu_times()[:2])
            replies = list(pool.map(partial(ask, max_tokens=max_tokens), prompts))
            cpu_s = sum(child.cpu_times()[:2]) - start
            read, written = (
                sum(getattr(reply.usage, f"{kind}_tokens") for reply in replies)
                for kind in ("prompt", "completion")
            )
            print(f"  {what}: {cpu_s:.2f} s to read {read:,} tokens and write {written:,}", flush=True)
            return [reply.choices[0].message.content for reply in replies]

        ask("Hello", 1)
        timed("one answer", ["Write a very long story."], 48)
        notes = "The password is walrus. " + "The sky was grey that day, as usual. " * (long_tokens // 10)
        print(f"    {timed('a long prompt', [f'{notes}What is the password?'], 16)[0]!r}")
        if arguments.quiz:
            right = list(
                map(grade, timed("the quiz, 16 at once", [row["prompt"] for row in QUIZ], 128), QUIZ)
            )
            print(f"    {sum(right)} of {len(right)} right: {''.join(str(int(each)) for each in right)}")
        if sys.platform == "linux":
            peak_kb = Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]
            print(f"  at most {int(peak_kb) / 1e3:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", type=int, default=500, help="tokens in the long prompt")
    parser.add_argument("--quiz", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    for name in REVISIONS:
        measure(name, arguments.long)
