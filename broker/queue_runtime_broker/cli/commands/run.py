"""`qrt run`."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.options import ConfigFile

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# These are the statuses that shells use.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127
_SIGNALLED = 128


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    config: ConfigFile = None,
) -> None:
    """Run a command against a throwaway broker that has the test controls.

    The command gets the variables of `qrt env`, and its exit status becomes that of `qrt run`.
    """
    from queue_runtime._testing.scratch_server import scratch_server

    child = _Child()
    with (
        tempfile.TemporaryDirectory(prefix="qrt-run-") as folder,
        scratch_server(Path(folder), config) as server,
    ):
        status = child.run(command, {**os.environ, **server.environment})
    raise typer.Exit(status)


class _Child:
    """Takes over the signals as it is made, so that none can prevent the clean-up."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._early_signal = 0
        for name in _PASSED_ON:
            number = getattr(signal, name, None)
            # A signal that is ignored, as under nohup, must stay ignored for the command.
            if number is not None and signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._pass_on)

    def run(self, command: list[str], environment: dict[str, str]) -> int:
        if self._early_signal:
            return _SIGNALLED + self._early_signal
        # On Windows only `which` finds a script such as npm.cmd.
        program = shutil.which(command[0]) or command[0]
        try:
            self._process = subprocess.Popen(
                [program, *command[1:]], env=environment, close_fds=False
            )
        except OSError as error:
            output.note(f"error: cannot run {command[0]}: {error.strerror}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        if self._early_signal:
            self._process.send_signal(self._early_signal)
        status = self._process.wait()
        return status if status >= 0 else _SIGNALLED - status

    def _pass_on(self, number: int, _: object) -> None:
        if self._process is None:
            self._early_signal = number
        elif not _came_from_terminal(number):
            self._process.send_signal(number)


def _came_from_terminal(number: int) -> bool:
    """A terminal sends Ctrl-C to the command too, and a second one would cut its clean-up short."""
    if sys.platform == "win32":
        return number == signal.SIGINT
    if number not in (signal.SIGINT, signal.SIGQUIT):
        return False
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
