from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from proberoute.cli.options import MaxCost, names_in


def collect(
    prompts: Annotated[Path, Argument(help="A table, an OpenAI batch or fine-tuning file, or a .txt.")],
    config: Annotated[Path, Option(help="The router.yaml that names the backends.")],
    out: Annotated[Path, Option(help="The results table to write. The answers are kept beside it.")],
    samples: Annotated[int, Option(min=1, max=1024, help="Answers from each backend to each prompt.")] = 1,
    max_cost: MaxCost = None,
    grader: Annotated[
        str, Option(help="auto, exact, phrase, number, math, choice, judge, or your FILE.py:FUNCTION.")
    ] = "auto",
    judge: Annotated[str | None, Option(help="The backend that judges. Default: the reference.")] = None,
    label: Annotated[
        Literal["success_rate", "greedy", "maj_at_k", "pass_at_k"], Option(help="What becomes the score.")
    ] = "success_rate",
    backends: Annotated[str, Option(help="Ask only these backends, as A,B.", show_default=False)] = "",
    route: Annotated[str, Option(help="Ask this route's backends, with its reference.")] = "auto",
    temperature: Annotated[float | None, Option(min=0, help="Default: the backend's own.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The longest answer. Default: the backend's own.")
    ] = None,
    concurrency: Annotated[
        int, Option(min=1, max=4096, help="The most calls in flight to each backend.")
    ] = 100,
    requests_per_minute: Annotated[
        float | None, Option(min=0, help="The most calls to each backend.")
    ] = None,
) -> None:
    """Send prompts to every backend, and grade the answers into a table to train on."""
    from proberoute.lab.collect.options import Options
    from proberoute.lab.collect.run import run_collect
    from proberoute.router.config import load_config

    options = Options(
        samples=samples,
        max_cost_usd=max_cost,
        grader=grader,
        judge=judge,
        label=label,
        backends=names_in(backends),
        temperature=temperature,
        max_tokens=max_tokens,
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
    )
    run_collect(prompts, load_config(config).of_route(route), out, options)
