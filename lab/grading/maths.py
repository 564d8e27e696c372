"""The grader for mathematical expressions. math-verify times out by a signal, so it has its own processes."""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from proberoute.lab.grading import Grade, Ungraded

TIMEOUT_S = 5
MAX_PROCESSES = 4


class MathGrader:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    async def grade(self, answer: str, reference: str) -> Grade:
        pool = self._pool = self._pool or ProcessPoolExecutor(
            min(MAX_PROCESSES, os.cpu_count() or 1), multiprocessing.get_context("spawn"), _prepare_process
        )
        try:
            return await asyncio.wrap_future(pool.submit(_grade, answer, reference, TIMEOUT_S))
        except BrokenProcessPool as error:
            if self._pool is pool:
                self._pool = None
            raise Ungraded("the maths grader's process died") from error

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _grade(answer: str, reference: str, timeout_s: int) -> Grade:
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    delimited = any(mark in reference.replace("\\$", "") for mark in ("$", "\\boxed", "\\[", "\\("))
    wanted = parse(reference if delimited else f"${reference}$")
    if not wanted:
        raise Ungraded("math-verify cannot read the reference")
    bare = "\n" not in answer.strip() and "$" not in answer and not any(map(_is_word, answer.split()))
    try:
        claim = parse(
            f"${answer.strip()}$" if bare else answer, parsing_timeout=timeout_s, raise_on_error=True
        )
        right = verify(wanted, claim, timeout_seconds=timeout_s, raise_on_error=True)
    except TimeoutException:
        raise Ungraded("math-verify timed out") from None
    except Exception:  # sympy fails on one way of comparing, and math-verify can go on to the others
        claim = parse(answer, parsing_timeout=timeout_s)
        right = verify(wanted, claim, timeout_seconds=timeout_s)
    return Grade(float(right), str(claim[-1]).replace(" ", "") if claim else None)


def _is_word(text: str) -> bool:
    return len(word := text.rstrip(".,:")) > 1 and word.isalpha()


def _prepare_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable()  # math-verify logs the answers that it gives up on
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
