"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from queue_runtime_broker.cli.support import output

if TYPE_CHECKING:
    from rich.progress import Progress

SECONDS_BETWEEN_LINES = 2


@contextmanager
def progress(verb: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the size of each finished batch."""
    if not sys.stderr.isatty():
        yield _Lines(verb, total).advance
        return
    with new_bars() as bar:
        task = bar.add_task(verb, total=total)
        yield lambda count: bar.advance(task, count)


def new_bars() -> "Progress":
    """Progress bars on standard error, each labelled with its task's description."""
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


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
