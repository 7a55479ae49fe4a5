"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from queue_runtime_broker.cli.support import output

SECONDS_BETWEEN_LINES = 2


@contextmanager
def progress(verb: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the size of each finished batch."""
    if not sys.stderr.isatty():
        yield _Lines(verb, total).advance
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    with Progress(
        verb,
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(verb, total=total)
        yield lambda count: bar.advance(task, count)


class _Lines:
    def __init__(self, verb: str, total: int | None) -> None:
        self._verb = verb
        self._of_total = "" if total is None else f" of {total:,}"
        self._done = 0
        self._printed_at = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._printed_at >= SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            output.note(f"{self._verb}: {self._done:,}{self._of_total}")
