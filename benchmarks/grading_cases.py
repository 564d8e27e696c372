"""Check the number grader against someone else's verdicts, and show each disagreement.

    python benchmarks/grading_cases.py CASES.jsonl

Each line has `prompt`, `reference`, `response` and `correct`.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from proberoute.lab.grading.number import grade_number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    with parser.parse_args().cases.open(encoding="utf-8") as file:
        cases = [json.loads(line) for line in file]

    disagreements = 0
    for line, case in enumerate(cases, 1):
        grade = grade_number(case["response"], case["reference"], case["prompt"])
        if grade.score != case["correct"]:
            disagreements += 1
            print(f"line {line}: the reference is {case['reference']}, we read {grade.vote}; {explain(case)}")
            print(f"    ...{case['response'].strip()[-160:]!r}")
    agreed = binomtest(len(cases) - disagreements, len(cases))
    low, high = agreed.proportion_ci()
    print(f"agreed on {agreed.k} of {agreed.n}: {agreed.statistic:.1%} (95%: {low:.1%} to {high:.1%})")


def explain(case: dict[str, Any]) -> str:
    """Whether the usual shortcut, to read the last run of digits, accounts for the source's verdict."""
    *_, last = re.finditer(r"\d+", "0 " + case["response"].replace(",", ""))
    if (str(int(last[0])) == case["reference"]) != case["correct"]:
        return "unexplained"
    kind = "the decimals of a number" if last.string[last.start() - 1] == "." else "another number"
    return f"the source's verdict fits the last digits, {last[0]}: {kind}"


if __name__ == "__main__":
    main()
