"""The grader for mathematical expressions. math-verify times out by a signal, so it has its own processes."""

import asyncio
import logging
import multiprocessing
import os
import re
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from proberoute.lab.grading import Grade
from proberoute.lab.grading.claim import stated_claim

TIMEOUT_S = 5
MAX_PROCESSES = 4
_WORDS = re.compile(
    r"(?<![\\A-Za-z])(?!sin|cos|tan|log|ln|exp|sqrt|pi)[A-Za-z]{2}|\\(?:text|mbox|boxed)|[$?]"
)


def stated_expression(answer: str, question: str = "") -> str | None:
    """The answer's claim, if it is one expression and no words. math-verify would guess at anything else."""
    claim = re.sub(r"\A(?:\$+|\\[(\[])|(?:\$+|\\[)\]])\Z", "", stated_claim(answer, question) or "").strip()
    return claim if claim and not _WORDS.search(claim) else None


class MathGrader:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    async def grade(self, expression: str, reference: str) -> Grade | None:
        pool = self._pool = self._pool or ProcessPoolExecutor(
            min(MAX_PROCESSES, os.cpu_count() or 1), multiprocessing.get_context("spawn"), _prepare_process
        )
        try:
            return await asyncio.wrap_future(pool.submit(_grade, expression, reference, TIMEOUT_S))
        except BrokenProcessPool:
            if self._pool is pool:
                self._pool = None
            return None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _grade(expression: str, reference: str, timeout_s: int) -> Grade | None:
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException

    delimited = any(mark in reference.replace("\\$", "") for mark in ("$", "\\boxed", "\\[", "\\("))
    latex = [LatexExtractionConfig()]
    try:
        wanted, claim = (
            parse(text, latex, "no_fallback", parsing_timeout=timeout_s, raise_on_error=True)
            for text in (reference if delimited else f"${reference}$", f"${expression}$")
        )
        if not wanted or not claim:
            return None
        right = verify(wanted, claim, timeout_seconds=timeout_s, raise_on_error=True)
    except (TimeoutException, Exception):  # sympy raises many kinds
        return None
    # A rounded value, or an equation in another form, may be right though it is not equal.
    if not right and re.search(r"\d\.\d|[=<>%]|\\(?:[lg]eq?|in|pm|approx|circ)\b", expression + reference):
        return None
    return Grade(float(right), str(claim[0]).replace(" ", ""))


def _prepare_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable()  # math-verify logs the answers that it gives up on
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
