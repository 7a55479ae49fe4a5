"""What nodes say to each other. A record on a connection is a MessagePack array of these frames."""

from msgspec import Raw, Struct

from queue_runtime import errors
from queue_runtime.errors import QueueError
from queue_runtime_broker.core.commands import RulesChanged, Superseded
from queue_runtime_broker.core.settings import Settings


class _Frame(Struct, array_like=True, gc=False):
    pass


# From the node that connected


class Call(_Frame, tag=1):
    id: int
    operation: int
    """Its index in `operations.OPERATIONS`."""
    queue: str
    actor: str
    deadline: int
    """In log time."""
    wait: float
    command: Raw


class Stop(_Frame, tag=2):
    """End this call's wait, and answer it with what there is."""

    id: int


class Question(_Frame, tag=3):
    id: int
    subject: str
    payload: bytes


# From the node that accepted


class Reply(_Frame, tag=4):
    id: int
    value: Raw


class Failure(_Frame, tag=5):
    id: int
    error: str
    """The name of the error's class. Empty for a fault in the node's own code."""
    text: bytes


class Declined(_Frame, tag=6):
    """The command has a value that its type does not allow, and was not run."""

    id: int


class Loaded(_Frame, tag=7):
    """The settings of a queue that the caller has used, whenever they change. None if it has left
    this node's memory."""

    queue: str
    settings: Settings | None


class Leaving(_Frame, tag=8):
    """Pass no more calls, and close the connection once those under way are answered."""


CallerFrame = Call | Stop | Question
OwnerFrame = Reply | Failure | Declined | Loaded | Leaving

_ERRORS: dict[str, type[QueueError]] = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), Superseded, RulesChanged)
    if isinstance(kind, type) and issubclass(kind, QueueError)
}


def failure_of(call_id: int, error: Exception) -> Failure:
    known = [kind for kind in type(error).__mro__ if _ERRORS.get(kind.__name__) is kind]
    if not known:
        return Failure(call_id, "", type(error).__name__.encode())
    return Failure(call_id, known[0].__name__, str(error).encode(errors="surrogatepass"))


def error_of(failure: Failure, node: str) -> Exception:
    text = failure.text.decode(errors="surrogatepass")
    if not failure.error:
        return RuntimeError(f"node {node} failed with {text}; its log has the details")
    return _ERRORS.get(failure.error, QueueError)(text)
