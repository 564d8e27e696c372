"""Collect the results on which the embedded models' probe is trained.

python -m scripts.collect_embedded embedded-results.parquet
"""

import argparse
from pathlib import Path

from proberoute.backends.embedded.config import embedded_config
from proberoute.backends.embedded.launch import embedded_models
from proberoute.lab.collect.job import Job
from proberoute.lab.collect.run import run_collect
from proberoute.lab.tables import write_table
from scripts.quiz.generate import generate_prompts
from scripts.quiz.grade import GRADER

MAX_TOKENS = 128  # the few longer answers are mostly loops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--prompts", type=int, default=1800)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    prompts = arguments.out.with_suffix(".prompts.parquet")
    write_table(generate_prompts(arguments.prompts, arguments.seed), prompts)
    with embedded_models() as base_url:
        job = Job(prompts, embedded_config(base_url), grader=GRADER, max_tokens=MAX_TOKENS)
        run_collect(job, arguments.out)


if __name__ == "__main__":
    main()
