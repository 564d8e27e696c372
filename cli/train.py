from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from proberoute.cli.options import Depth, EncoderName, EncoderUrl, Models, Prices, names_in


def train(
    results: Annotated[Path, Argument(help="A table with a score for each prompt and model.")],
    out: Annotated[Path, Option(help="The probe folder to write.")],
    prices: Prices = None,
    models: Models = None,
    encoder: EncoderName = None,
    depth: Depth = None,
    answers: Annotated[
        bool, Option("--answers", help="Fit an answer head for every model, not only for drafters.")
    ] = False,
    encoder_url: EncoderUrl = None,
) -> None:
    """Fit a probe to a table of results, and print the config that serves it."""
    from proberoute.lab.train import encoder_to_train_on, train_on_table
    from proberoute.lab.train_summary import print_summary
    from proberoute.probes.folder import check_writable, save_probe
    from proberoute.probes.spec import pin_encoder
    from proberoute.router.config import encoder_server
    from proberoute.router.prices import read_prices

    check_writable(out)
    server = encoder_server(encoder_url)
    probe, known_prices = train_on_table(
        results,
        names_in(models),
        read_prices(prices) if prices else {},
        answers,
        lambda: encoder_to_train_on(pin_encoder(encoder, depth), server),
    )
    save_probe(probe, out)
    print_summary(probe, out, known_prices)
