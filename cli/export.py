"""The `export` commands."""

from functools import partial
from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import BadParameter, Option, Typer, echo

from proberoute.cli.options import Client, RouteName, Since, Store, Until
from proberoute.probes.errors import TableError

export = Typer(no_args_is_help=True, rich_markup_mode=None)

_Config = Annotated[Path, Option(help="The router.yaml that the gateway runs with.")]
_Table = Annotated[Path, Option(help="The table to write: .parquet, .csv, .jsonl or .xlsx.")]


@export.command()
def prompts(
    config: _Config,
    out: _Table,
    limit: Annotated[int, Option(min=1, help="The most prompts to draw.")] = 2000,
    route: RouteName = "auto",
    since: Since = None,
    until: Until = None,
    client: Client = None,
    store: Store = None,
) -> None:
    """Write a random sample of captured prompts, for `collect`."""
    from proberoute.lab.traffic import export_prompts, write_export
    from proberoute.store.reading import Window

    write_export(
        partial(export_prompts, limit=limit), config, store, route, Window.parse(since, until, client), out
    )
    options = f"--config {quote(str(config))}" + f" --route {quote(route)}" * (route != "auto")
    echo(f"Next: proberoute collect {quote(str(out))} {options} --out labelled.parquet")


@export.command()
def results(
    config: _Config,
    out: _Table,
    labelled: Annotated[
        Path | None, Option(help="What `collect` made of `export prompts`. It corrects the traffic's bias.")
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="The scores as they were given: to read, not to train on.")
    ] = False,
    limit: Annotated[int, Option(min=1, help="The most scored requests to take.")] = 20_000,
    route: RouteName = "auto",
    since: Since = None,
    until: Until = None,
    client: Client = None,
    store: Store = None,
) -> None:
    """Write scored traffic, its bias corrected, for `train`."""
    from proberoute.lab.tables.writing import check_writable
    from proberoute.lab.traffic import HOW_TO_LABEL, export_raw, export_results, write_export
    from proberoute.store.reading import Window

    if raw and labelled:
        raise TableError("give either --labelled or --raw")
    if not raw and not labelled:
        raise TableError(
            "scored traffic alone would mislead: it shows each model only on the prompts that were routed to "
            "it, and only where someone chose to score. Label a random sample on every backend:\n\n"
            f"{HOW_TO_LABEL}\n\nThen add --labelled labelled.parquet. Or add --raw for the plain scores."
        )
    check_writable(out, labelled)
    make = partial(export_results, labelled=labelled) if labelled else export_raw
    write_export(partial(make, limit=limit), config, store, route, Window.parse(since, until, client), out)
    if labelled:
        echo(f"Next: proberoute train {quote(str(out))} --out new-probe")


@export.command("encoder")
def cut_encoder(
    out: Annotated[Path, Option(help="The checkpoint folder to write.")],
    probe: Annotated[Path | None, Option(help="The probe folder. Default: the starter probe.")] = None,
    encoder: Annotated[
        str | None, Option(help="With no probe yet: a Hugging Face name, NAME@REVISION or folder.")
    ] = None,
    depth: Annotated[
        int | None, Option(min=1, help="With no probe yet: the layer to read. Default: 6.")
    ] = None,
) -> None:
    """Write the layers that a probe reads, for vLLM to serve."""
    if probe and (encoder or depth):
        raise BadParameter("a probe names its own encoder and depth; give --probe, or --encoder and --depth")
    from proberoute.lab.export import export_encoder, serve_command
    from proberoute.probes.folder import load_probe
    from proberoute.probes.shipped import STARTER_PROBE
    from proberoute.probes.spec import pin_encoder

    card = None if encoder or depth else load_probe(probe or STARTER_PROBE).card
    spec = card.encoder if card else pin_encoder(encoder, depth).deepest_only()
    export_encoder(spec, out, exact_weights=bool(card and card.exact_weights))
    echo(f"Wrote {spec.label} to {out}. Serve it:\n")
    echo(f"  {serve_command(spec, out)} --host 127.0.0.1 --port 8100\n")
    echo("Then add this to router.yaml, or give the URL to train, predict or evaluate as --encoder-url:\n")
    echo("  encoder: {base_url: http://127.0.0.1:8100}")
