"""The one server of a pytest run, and which of its queues and topics outlive a test."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from queue_runtime._testing.controls import ToolControls
from queue_runtime._testing.scratch_server import scratch_server


class SharedServer:
    """Queues and topics last as long as what made them: the file, a fixture, or one test."""

    def __init__(self, stack: ExitStack, config: Path | None) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qrt-pytest-")))
        self.server = stack.enter_context(scratch_server(folder, config))
        self._controls = ToolControls(self.server.url)
        self._kept = self.names()

    def names(self) -> set[str]:
        return self._controls.names()

    def keep(self, names: set[str]) -> None:
        self._kept |= names

    def discard(self, names: set[str]) -> None:
        self._kept -= names
        self._controls.delete(names)

    def clean_up(self) -> None:
        self._controls.delete(self.names() - self._kept)
        self.server.reset()
