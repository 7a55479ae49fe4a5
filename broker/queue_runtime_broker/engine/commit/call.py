"""Commands on their way through a commit, with the futures that their callers await."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from queue_runtime_broker.core.commands import Actor, Command
from queue_runtime_broker.engine.persistence.replica import Replica


class Call(Struct, eq=False):
    """One command for one queue."""

    command: Command[Any]
    actor: Actor
    future: asyncio.Future[Any]
    size: int
    may_wait: bool = False
    """Whether an empty reply parks the call instead of ending it."""
    wait_list: bytes | str | None = None
    """Where the call is parked, if it is."""
    reply: Any = None
    error: Exception | None = None
    replica: Replica | None = None
    """Set once the reply is committed."""
    on_undelivered: Callable[["Call"], None] | None = None
    """Releases the locks in a committed reply that the caller will never see."""

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)

    def release_undelivered(self) -> None:
        if self.replica is not None and self.reply and (release := self.on_undelivered):
            self.on_undelivered = None
            release(self)
