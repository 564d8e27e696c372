"""How long a RESULTS table takes to read, beside polars reading the same file with no checks.

python benchmarks/collect_tables.py [--prompts 100000]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from proberoute.lab.tables import read_results, write_table

MODELS = 5
PEERS = {".parquet": pl.read_parquet, ".csv": pl.read_csv, ".jsonl": pl.read_ndjson}


def cpu_seconds(read: Callable[[Path], object], path: Path) -> float:
    start = time.process_time()
    read(path)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=100_000)
    prompts = parser.parse_args().prompts
    rng, rows = np.random.default_rng(0), np.arange(prompts * MODELS)
    table = pl.DataFrame(
        {"id": rows // MODELS, "model": rows % MODELS, "score": rng.random(len(rows)).round(2)}
    ).with_columns(
        prompt=pl.format("Question {}: " + 'what, in "plain" words, does this mean? ' * 6, "id"),
        output_tokens=rng.integers(1, 2000, len(rows)),
    )
    with tempfile.TemporaryDirectory() as folder:
        for extension, peer in PEERS.items():
            write_table(table, path := Path(folder, f"results{extension}"))
            ours, theirs = cpu_seconds(read_results, path), cpu_seconds(peer, path)
            print(f"{extension:9} {ours:5.2f} CPU s, {ours / theirs:4.1f} times polars alone")


if __name__ == "__main__":
    main()
