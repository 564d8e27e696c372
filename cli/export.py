from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option, echo


def export(
    out: Annotated[Path, Option(help="The checkpoint folder to write.")],
    probe: Annotated[Path | None, Option(help="The probe folder. Default: the starter probe.")] = None,
    encoder: Annotated[
        str | None, Option(help="With no probe yet: a Hugging Face name, NAME@REVISION or folder.")
    ] = None,
    depth: Annotated[
        int | None, Option(min=1, help="With no probe yet: the layer to read. Default: 6.")
    ] = None,
) -> None:
    """Write the encoder, cut to the layers that a probe reads, for vLLM to serve."""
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
