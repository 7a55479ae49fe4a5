"""Which function decides which command."""

from collections.abc import Callable
from typing import Any, TypeVar

from queue_runtime_broker.core.commands import Actor, Command, Decision
from queue_runtime_broker.core.state.queue_state import QueueState

Decide = Callable[[QueueState, Any, int, Actor], Decision[Any]]
D = TypeVar("D", bound=Decide)

DECISIONS: dict[type, Decide] = {}


def decides(command: type[Command[Any]]) -> Callable[[D], D]:
    def register(function: D) -> D:
        DECISIONS[command] = function
        return function

    return register
