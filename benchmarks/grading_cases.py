"""Check the grading rules against someone else's verdicts, and show each disagreement.

    python -m benchmarks.grading_cases CASES.jsonl

Each line has `prompt`, `reference`, `response` and `correct`.
"""

import argparse
import json
from pathlib import Path

from scipy.stats import binomtest

from proberoute.lab.grading.rules import grade_number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    with parser.parse_args().cases.open(encoding="utf-8") as file:
        cases = [json.loads(line) for line in file]

    graded = disagreements = 0
    for line, case in enumerate(cases, 1):
        grade = grade_number(case["response"], case["reference"], case["prompt"])
        graded += grade is not None
        if grade and grade.score != case["correct"]:
            disagreements += 1
            print(f"line {line}: the reference is {case['reference']}, we read {grade.vote}")
            print(f"    ...{case['response'].strip()[-160:]!r}")
    print(f"left to the judge: {share(len(cases) - graded, len(cases))}")
    print(f"graded otherwise than the source: {share(disagreements, graded)}")


def share(count: int, total: int) -> str:
    low, high = binomtest(count, total).proportion_ci()
    return f"{count} of {total}, {count / total:.1%} (95%: {low:.1%} to {high:.1%})"


if __name__ == "__main__":
    main()
