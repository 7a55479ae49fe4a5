"""How the server's metrics see the calls that pass through the engine."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from queue_runtime_broker.core.commands import Command

_NOTHING = nullcontext()


class Observer:
    """This one observes nothing. Pass a subclass to `Engine.observe`."""

    def call(self, actor: str, queue: str, command: Command[Any]) -> AbstractContextManager[None]:
        """Entered as the call starts, and left when it returns or raises."""
        return _NOTHING

    def delivered(self, actor: str, queue: str, count: int) -> None:
        """A receive returned that many messages."""
