"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Config = Annotated[Path | None, Option(help="The gateway's router.yaml. Default: the embedded models.")]
RouteName = Annotated[str, Option(help="One of the config's routes.")]
Models = Annotated[str | None, Option(help="Only these models, separated by commas.")]
Prices = Annotated[
    Path | None, Option(help="A JSON file of prices. Default: the table's cost_usd, or list prices.")
]
MaxCost = Annotated[
    float | None, Option(min=0, help="Stop at this many USD, counting earlier runs. 0 sends nothing.")
]
Json = Annotated[bool, Option("--json", help="Print every figure as JSON, and nothing else.")]

EncoderName = Annotated[
    str | None, Option(help="A Hugging Face name, NAME@REVISION or folder. Default: SmolLM2-135M-Instruct.")
]
Depth = Annotated[int | None, Option(min=1, help="The deepest layer to read. Deeper is slower. Default: 6.")]
EncoderUrl = Annotated[
    str | None,
    Option(help="A vLLM server that runs the encoder; see `export encoder`. Default: run it here."),
]

Since = Annotated[
    str | None, Option(metavar="WHEN", help="From this age (12h, 7d) or UTC time (2027-01-31).")
]
Until = Annotated[str | None, Option(metavar="WHEN", help="Up to this age or time.")]
Client = Annotated[str | None, Option(metavar="KEY", help="Only this client key: its name or fingerprint.")]
Store = Annotated[
    str | None, Option(metavar="FILE|URL", help="A SQLite file or a PostgreSQL URL. Default: the config's.")
]


def names_in(listed: str | None) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, (listed or "").split(","))))
