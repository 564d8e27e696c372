"""What biased scores from traffic do to a probe. `python -m benchmarks.scored_traffic [RUNS]`"""

import sys
from collections import defaultdict
from contextlib import closing, redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.public_sets import print_row
from benchmarks.scored_traffic_world import HABITS, LIMIT, World
from proberoute.lab.tables.writing import write_table
from proberoute.lab.traffic import export_prompts, export_raw, export_results
from proberoute.store.database import Database
from proberoute.store.reading import Window, find_store

_REQUESTS, _LABELLED = 20_000, 1000


def tables_of(world: World, habit: str, labels: int, folder: Path) -> dict[str, pl.DataFrame]:
    """Four ways to make a table to train on."""
    with closing(Database(find_store(None, str(folder / "store.db")))) as store, store.transaction() as rows:
        world.serve(rows, habit)
        labelled = world.collect(export_prompts(rows, Window(), {}, labels).table)
        write_table(labelled, folder / "labelled.parquet")
        naive = export_raw(rows, Window(), {}, _REQUESTS).table.select("id", "prompt", "model", "score")
        return {
            "scores as they are": naive,
            "the same, with the labelled sample": pl.concat([naive, labelled.select(naive.columns)]),
            "the labelled sample alone": labelled,
            "`export results`": export_results(
                rows, Window(), {}, folder / "labelled.parquet", _REQUESTS
            ).table,
        }


def main(runs: int) -> None:
    figures = {
        "loss": "true loss",
        "saving": "saving, %",
        "hope": "cheap head too high by",
        "hope_on_hard": "on hard prompts",
        "error": "mean error",
    }
    print_row("feedback", "trained on", "promise broken", *figures.values(), heading=True)
    for number, habit in enumerate(HABITS):
        found = defaultdict(list)
        for run in range(runs):
            world = World(1000 * (number + 1) + run, _REQUESTS)
            with TemporaryDirectory() as folder, redirect_stderr(StringIO()):
                for name, table in tables_of(world, habit, _LABELLED, Path(folder)).items():
                    found[name].append(world.measure(world.train(table, Path(folder) / "results.parquet")))
        for name, measured in found.items():
            columns = [100 * np.array([each[figure] for each in measured]) for figure in figures]
            cells = (f"{each.mean():z.1f} ± {2 * each.std(ddof=1) / np.sqrt(runs):.1f}" for each in columns)
            print_row(habit, name, f"{(columns[0] > 100 * LIMIT).sum()} of {runs}", *cells)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
