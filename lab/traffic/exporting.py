"""From a config's store to a table on disk."""

from pathlib import Path

from proberoute.lab.tables.writing import PRIVATE, check_writable, write_table
from proberoute.lab.traffic.prompts import Exported, export_prompts
from proberoute.lab.traffic.results import HOW_TO_LABEL, export_raw, export_results
from proberoute.probes.errors import TableError
from proberoute.router.config import load_config
from proberoute.store.reading import Window, find_store, reading


def write_prompts(config: Path, store: str | None, window: Window, out: Path, limit: int) -> list[str]:
    check_writable(out)
    with reading(find_store(config, store), window) as connection:
        return _write(export_prompts(connection, window, _heads(config), limit), out)


def write_results(
    config: Path, store: str | None, window: Window, out: Path, limit: int, labelled: Path | None, raw: bool
) -> list[str]:
    if raw and labelled:
        raise TableError("give either --labelled or --raw")
    if not raw and not labelled:
        raise TableError(
            "scored traffic alone would mislead: it shows each model only on the prompts that were routed to "
            "it, and only where someone chose to score. Label a random sample on every backend:\n\n"
            f"{HOW_TO_LABEL}\n\nThen add --labelled labelled.parquet. Or add --raw for the plain scores."
        )
    check_writable(out, labelled)
    with reading(find_store(config, store), window) as connection:
        if labelled:
            return _write(export_results(connection, window, _heads(config), labelled, limit), out)
        return _write(export_raw(connection, window, _heads(config), limit), out)


def _heads(config: Path) -> dict[str, str]:
    """`collect` files a backend's results under its head."""
    return {backend.name: backend.head or backend.name for backend in load_config(config).backends}


def _write(exported: Exported, out: Path) -> list[str]:
    write_table(exported.table, out, PRIVATE)  # it holds users' prompts, as the store does
    return [*exported.notes, f"Wrote {out}."]
