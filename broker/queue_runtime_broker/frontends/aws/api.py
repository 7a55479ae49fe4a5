"""What one AWS service gives the front end: its names on the wire, its actions and its errors."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from aiohttp import web

from queue_runtime.errors import QueueError, Throttled
from queue_runtime_broker.frontends.aws.errors import AwsError
from queue_runtime_broker.frontends.aws.query_protocol import QueryNames
from queue_runtime_broker.frontends.aws.shapes import Reply, Shape
from queue_runtime_broker.frontends.common.access import Key

Perform = Callable[[Any, Any], Awaitable[Reply | None]]
"""An action's function. It is called with `Api.request(...)` and the action's input."""
Action = tuple[type[Shape], Perform]


class JsonNames(NamedTuple):
    target_prefix: str
    """What comes before the action in the `X-Amz-Target` header."""
    error_namespace: str


class Api(ABC):
    """One service. To add one, subclass this and list it in `frontends/aws_plugin.py`."""

    name: str
    """As in a signature's scope, such as `sqs`."""
    version: str
    """The `Version` parameter of the Query protocol."""
    query_names: QueryNames
    json_names: JsonNames | None = None
    """None for a service that has only the Query protocol."""
    actions: Mapping[str, Action]
    public_files: Mapping[str, Callable[[], Awaitable[web.Response]]] = {}
    """What anyone may GET without a signature, by path."""

    async def start(self) -> None:  # noqa: B027 - Most services have nothing to start.
        """Runs before the port answers."""

    @abstractmethod
    def request(self, key: Key, http_request: web.BaseRequest, action: str) -> object:
        """The first argument of every action, for a request that has been authenticated."""

    def translated(self, error: QueueError) -> AwsError:
        """The reply for an error of the engine or of a quota."""
        if isinstance(error, Throttled):
            return AwsError("Throttling", str(error))
        return AwsError("InternalFailure", str(error), status=500)

    def too_large(self, action: str, limit: int) -> AwsError:
        """The reply for a request of over `limit` bytes. The action is empty if not yet known."""
        message = f"A request cannot be longer than {limit} bytes."
        return AwsError("RequestEntityTooLarge", message, status=413)
