"""From a RESULTS table to a probe."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from proberoute.lab.examples import training_examples
from proberoute.lab.features import progress_bars
from proberoute.lab.prices import prices_of
from proberoute.lab.tables import read_results
from proberoute.learn.answers import graded_answers
from proberoute.learn.examples import MIN_PROMPTS, Examples
from proberoute.learn.fit import fit_probe
from proberoute.probes.encoder import Encoder
from proberoute.probes.engines.vllm import EncoderServer
from proberoute.probes.errors import TableError
from proberoute.probes.folder import load_probe
from proberoute.probes.probe import Probe
from proberoute.probes.shipped import STARTER_PROBE
from proberoute.probes.spec import EncoderSpec
from proberoute.router.prices import Price


def train_on_table(
    path: Path,
    models: Sequence[str] | None,
    given_prices: Mapping[str, Price],
    answers: bool,
    load_encoder: Callable[[], Encoder],
) -> tuple[Probe, dict[str, Price | None]]:
    """The probe, and the price of each of its heads where one is known."""
    table = read_results(path, models, responses=True)
    examples, prices = training_examples(table), prices_of(table, given_prices)
    del table  # it can be the size of all the rest
    if answers and not graded_answers(examples):
        raise TableError(
            f"--answers needs a `response` column that holds, with their scores, one model's answers to "
            f"{MIN_PROMPTS} prompts or more; `proberoute collect` writes one"
        )
    # Only now, since a bad table should be refused before any download.
    encoder, starter = load_encoder(), load_probe(STARTER_PROBE)
    with progress_bars() as progress:
        return fit_probe(
            examples, encoder, starter, prices, all_answers=answers or None, progress=progress
        ), prices


def encoder_to_train_on(spec: EncoderSpec, server: EncoderServer | None) -> Encoder:
    if server is None:
        return Encoder(spec)
    # No probe vouches for the server yet, so the real weights do, on one prompt. The GPU is vLLM's.
    local = Encoder(spec.deepest_only())
    local.engine = local.local_engine("cpu")
    return Encoder(local.spec, local.known_states(), server)


def train_probe(examples: Examples, encoder: Encoder, starter: Probe | None = None) -> Probe:
    with progress_bars() as progress:
        return fit_probe(examples, encoder, starter, progress=progress)
