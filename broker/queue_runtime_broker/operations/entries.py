"""What the table records about an operation, besides the method that does it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from queue_runtime._protocols.native.operation import OPERATIONS, Method, Operation

RightName = Literal["send", "listen", "manage"]


@dataclass(frozen=True, slots=True)
class TableEntry:
    operation: Operation
    method: Callable[..., Any]
    right: RightName | None
    """What an access key needs on the operation's queue. None stands for any right."""
    route: str | None = None
    """An HTTP method and a path below the queue's. The route is made from `method`'s signature."""
    locks: bool = False
    """It takes locks, so its caller may cancel it."""
    large_reply: bool = False
    """Its reply can be far larger than the call, however often it is repeated."""


ENTRIES: dict[str, TableEntry] = {}
"""By the name of the operation."""


def entry(right: RightName | None, *, name: str = "", **options: Any) -> Callable[[Method], Method]:
    """Enter a method as the operation `name`, by default its own. `TableEntry` has the options."""

    def register(method: Method) -> Method:
        operation = OPERATIONS[name or method.__name__]
        ENTRIES[operation.name] = TableEntry(operation, method, right, **options)
        return method

    return register
