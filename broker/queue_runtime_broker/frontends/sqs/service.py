"""What every action is given: the request, and the state that outlives requests."""

from collections.abc import Awaitable
from dataclasses import dataclass, field

from aiohttp import web

from queue_runtime.errors import QueueNotFound
from queue_runtime_broker.core.events import TENANT_LEVEL
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.catalog import Change
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.names import Dialect, has_suffix, sqs_name
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.frontends.aws.account import Account
from queue_runtime_broker.frontends.aws.errors import missing_parameter
from queue_runtime_broker.frontends.aws.ids import Ids
from queue_runtime_broker.frontends.common.access import Key, Right
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.sqs import names
from queue_runtime_broker.frontends.sqs.config import SqsSection


@dataclass(slots=True)
class Service:
    context: Context
    section: SqsSection
    account: Account
    bytes: Quota
    """Counts requests in progress, and replies that clients have not yet read."""
    ids: Ids = field(default_factory=Ids)

    def base_url(self, request: web.BaseRequest | None) -> str:
        context = self.context
        if request is None:
            return context.public_url or context.endpoint.url
        return context.base_url(request)

    def tenant_of(self, group_id: str | None) -> str | None:
        """A group is a tenant once the database can store one. Until then it is only a label."""
        return group_id if self.context.engine.store.format_level >= TENANT_LEVEL else None


@dataclass(slots=True)
class Queue:
    handle: QueueHandle
    settings: Settings

    @property
    def name(self) -> str:
        """The broker's name for it."""
        return self.handle.name

    @property
    def sqs_name(self) -> str:
        """The name that SQS clients see."""
        return sqs_name(self.handle.name, self.settings.sessions)


class SqsRequest:
    """One authenticated request. Queues declared in the configuration have no `http_request`."""

    __slots__ = ("actor", "engine", "http_request", "key", "service")

    def __init__(self, service: Service, key: Key, request: web.BaseRequest | None) -> None:
        self.service = service
        self.engine: Engine = service.context.engine
        self.key = key
        self.http_request = request
        self.actor = f"sqs:{key.name}"

    def queue_at(self, url: str, right: Right | None) -> Awaitable[Queue]:
        """The queue that `QueueUrl` names, or else the one whose URL was called."""
        if not url and self.http_request is not None:
            url = self.http_request.rel_url.raw_path.strip("/")
        if not url:
            raise missing_parameter("QueueUrl")
        return self.queue_named(names.in_url(url), right)

    async def queue_named(self, name: str, right: Right | None) -> Queue:
        # Rights come first, so that a key learns nothing of queues that it does not cover.
        self.key.require(right, name)
        real, directory = name, self.engine.directory
        if has_suffix(name):
            # Whatever needs the manage right changes the queue, or destroys something in it.
            resolve = directory.resolve_to_change if right is Right.MANAGE else directory.resolve
            real = await resolve(name, Dialect.SQS)
            self.key.require(right, real, name)
        handle = self.engine.queue(real, self.actor, self.service.bytes)
        settings = await handle.settings()
        if name != real and name != sqs_name(real, settings.sessions):
            raise QueueNotFound(f"no queue is named {name!r}")  # It was replaced since the lookup.
        return Queue(handle, settings)

    async def update(self, queue: Queue, change: Change) -> Settings:
        return (await self.engine.update_queue(queue.name, change, self.actor)).settings

    def url_of(self, name: str) -> str:
        base = self.service.base_url(self.http_request)
        return names.url(base, self.service.section.account_id, name)

    @property
    def arn_prefix(self) -> str:
        return self.service.account.arn_prefix("sqs", self.http_request)
