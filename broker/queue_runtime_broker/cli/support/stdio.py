"""Copes with standard streams that are closed, or that cannot encode every character."""

import io
import os
import sys

from queue_runtime_broker.cli.support.output import Failure

_COMMANDS_WITHOUT_RESULT = ("serve", "demo", "work", "run")


def prepare(command: str | None) -> None:
    # Fill closed descriptors 0 to 2, or the next file opened would take one and receive output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = _discarding()
    if sys.stdout is None:
        if command not in _COMMANDS_WITHOUT_RESULT:
            raise Failure(f"standard output is closed; to discard it, send it to {os.devnull}")
        sys.stdout = _discarding()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def _discarding() -> io.TextIOWrapper:
    return open(os.devnull, "w", errors="backslashreplace")


def input_is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def require_input() -> None:
    if sys.stdin is None:
        raise Failure("standard input is closed, so there is nothing to read")
