"""CPU time and peak memory of each offline command, on small, usual and ten-times inputs.

    OMP_NUM_THREADS=1 python -m benchmarks.commands [--only REGEX] [--keep FOLDER]

The encoder's output is already in the cache, so add its time for prompts that it has not seen.
"""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from typer.main import get_command

from benchmarks.commands_inputs import Inputs
from benchmarks.public_sets import default_encoder, print_row
from proberoute.cli.app import app
from proberoute.probes.folder import load_probe

SIZES = (200, 2000, 20_000)
MODELS, MANY_MODELS, LARGEST = 5, 20, 100_000
REQUESTS_A_PROMPT = 5
# Each runs in the folder of one size, after those above it.
COMMANDS = {
    "collect": "collect prompts.xlsx --config router.yaml --out collected.parquet --grader exact",
    "train": "train results.parquet --out probe",
    "train --answers": "train results.parquet --out checking-probe --answers",
    "train, 20 models": "train many.parquet --out many-probe",
    "predict": "predict prompts.xlsx --probe probe --out predictions.xlsx",
    "route": "route Why? --config router.yaml",
    "batch, a tenth as many": "batch batch.jsonl --config router.yaml --out split",
    "evaluate --report": "evaluate results.parquet --probe probe --report report.html",
    "evaluate --report, 20 models": "evaluate many.parquet --probe many-probe --report report.html",
    "audit transfer": "audit transfer results.parquet",
    "audit tradeoff": "audit tradeoff results.parquet --config router.yaml",
    "export prompts": "export prompts --config router.yaml --out drawn.parquet",
    "export results": "export results --config router.yaml --labelled results.parquet --out all.parquet",
    "export encoder": "export encoder --probe probe --out encoder",
    "report": "report --config router.yaml",
}
# A child's peak memory starts at its parent's size, so a small process stands between.
_METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9)
"""


def measure(arguments: str, folder: Path) -> tuple[float, float]:
    """The CPU seconds and peak GB of one `proberoute` command."""
    command = [sys.executable, "-c", _METER, sys.executable, "-m", "proberoute", *arguments.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"proberoute {arguments} failed:\n{done.stderr}")
    cpu_s, peak_gb = map(float, done.stdout.split())
    return cpu_s, peak_gb


def cell(arguments: str, folder: Path) -> str:
    return "{:.1f} s, {:.2f} GB".format(*measure(arguments, folder))


def time_help(folder: Path) -> None:
    names = [""]
    for name, command in getattr(get_command(app), "commands", {}).items():
        names += [name, *(f"{name} {inner}" for inner in getattr(command, "commands", ()))]
    slowest = max(measure(f"{name} --help", folder)[0] for name in names)
    print(f"\nThe slowest --help of {len(names)} commands and groups: {slowest:.2f} CPU seconds.")


@contextmanager
def backend() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = Path(__file__).with_name("gateway_backend.py")
    with subprocess.Popen([sys.executable, script, str(port)]) as server:
        try:
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def prepare(folder: Path, size: int, base_url: str) -> None:
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    backends = [
        {"name": name, "model": name, "base_url": base_url, "price": {"input": 0, "output": rate}}
        for name, rate in (("model-0", 1), ("model-1", 2))
    ]
    config = {"probe": "probe", "backends": backends, "store": "sqlite:///router.db"}
    (folder / "router.yaml").write_text(json.dumps(config))
    (folder / "collected.answers.sqlite").unlink(missing_ok=True)
    shutil.rmtree(folder / "split", ignore_errors=True)
    if is_new:
        encoder = default_encoder()
        inputs = Inputs(encoder)
        inputs.write_prompts(folder / "prompts.xlsx", size)
        inputs.write_batch(folder / "batch.jsonl", size // 10)
        inputs.write_results(folder / "results.parquet", size, MODELS)
        inputs.write_results(folder / "many.parquet", size, MANY_MODELS)
        inputs.fill_store(folder / "router.yaml", REQUESTS_A_PROMPT * size)
        inputs.cache_prompts(encoder, size)
        inputs.cache_answers(encoder, folder / "results.parquet")


def time_largest_report(folder: Path) -> None:
    if not (table := folder / "largest.parquet").exists():
        encoder = load_probe(folder / "probe").encoder
        inputs = Inputs(encoder)
        inputs.cache_prompts(encoder, LARGEST)
        inputs.write_results(table, LARGEST, MODELS)
    figures = cell(f"evaluate {table.name} --probe probe --report report.html", folder)
    print(f"\nA report on {LARGEST:,} prompts and {MODELS} models: {figures}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows to run; `help` and `largest` are rows too")
    parser.add_argument("--keep", type=Path, help="a folder in which inputs and probes last between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, backend() as base_url:
        root = (options.keep or Path(temporary)).resolve()
        root.mkdir(exist_ok=True)
        os.environ["PROBEROUTE_CACHE"] = str(root / "cache")
        folders = [root / str(size) for size in SIZES]
        for folder, size in zip(folders, SIZES, strict=True):
            prepare(folder, size, base_url)
        print_row("command", *(f"{size:,} prompts" for size in SIZES), heading=True)
        for name, arguments in COMMANDS.items():
            if re.search(options.only, name):
                print_row(name, *(cell(arguments, folder) for folder in folders))
        if re.search(options.only, "largest"):
            time_largest_report(folders[-1])
        if re.search(options.only, "help"):
            time_help(root)


if __name__ == "__main__":
    main()
