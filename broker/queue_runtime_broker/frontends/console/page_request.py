"""The table of pages, and the request that each page is given."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aiohttp import web
from multidict import MultiDict

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import Summary
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine.engine import Engine, QueueInfo
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.stored_messages import StoredMessages
from queue_runtime_broker.frontends.common.access import Key, Right
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.common.statuses import status_of
from queue_runtime_broker.frontends.console import formats, rendering
from queue_runtime_broker.frontends.console.monitor import Monitor, TrackedQueue

QUEUE = "/console/queues/{queue}"
TOPIC = "/console/topics/{queue}"
PAGE_ROWS = 25

# A URL can only choose among these, so a crafted link cannot show text of its own.
_NOTICES = {
    "created": "The queue is ready.",
    "saved": "The settings are saved.",
    "sent": "The message is sent.",
    "duplicate": "That id was sent recently, so the copy was dropped.",
    "redriven": "Moved {dead_letters} back to the queue.",
    "deleted": "Deleted {dead_letters}.",
    "purged": "Purged {messages}.",
    "removed": "It is deleted.",
    "topic_created": "The topic is ready.",
    "subscribed": "The subscription is ready.",
    "rule_added": "The rule is added.",
    "rule_removed": "The rule is removed.",
    "retried": "Returned {messages} to the outbox.",
    "discarded": "Deleted {messages}.",
}


@dataclass(slots=True)
class PageRequest:
    context: Context
    monitor: Monitor
    http: web.BaseRequest
    key: Key | None = None
    query: MultiDict[str] = field(default_factory=MultiDict)
    form: MultiDict[str] = field(default_factory=MultiDict)
    found: QueueInfo | None = None
    track: TrackedQueue = field(default_factory=TrackedQueue)

    @property
    def engine(self) -> Engine:
        return self.context.engine

    @property
    def signed_in_key(self) -> Key:
        assert self.key is not None
        return self.key

    @property
    def actor(self) -> str:
        return f"console:{self.signed_in_key.name}"

    @property
    def provider(self) -> EmbeddedProvider:
        return EmbeddedProvider(self.engine, self.actor)

    @property
    def queue(self) -> QueueInfo:
        assert self.found is not None
        return self.found

    @property
    def handle(self) -> QueueHandle:
        return self.engine.queue(self.queue.name, self.actor)

    @property
    def stored_messages(self) -> StoredMessages:
        return self.engine.stored_messages(self.queue.stream)

    @property
    def summary(self) -> Summary | None:
        return self.track.summary

    @property
    def kind(self) -> str:
        settings = self.queue.settings
        return "topic" if settings.is_topic else "subscription" if settings.topic else "queue"

    def covers(self, queue: str) -> bool:
        return self.signed_in_key.covers(queue)

    def is_confirmed(self) -> bool:
        """Whether the form answers a question that was asked about this very queue."""
        if "confirmed" not in self.form:
            return False
        if self.form.get("stream") != str(self.queue.stream):
            raise InvalidArgument(
                f"the {self.kind} has been replaced since you were asked, so nothing was changed"
            )
        return True

    def may(self, right: str) -> bool:
        """Whether the key has the right on this page's queue, or on any if the page has none."""
        if self.found is None:
            return Right(right) in self.signed_in_key.rights
        return self.signed_in_key.allows(Right(right), self.found.name)

    def number(self, name: str, default: int = 0) -> int:
        return whole_number(name, self.query[name]) if name in self.query else default

    def render(self, template: str, status: int = 200, **values: Any) -> web.Response:
        shared = {
            "request": self,
            "queue": self.found,
            "now": self.engine.now(),
            "notice": self._notice(),
            "error": None,
        }
        return rendering.html(template, shared | values, status)

    def render_form(self, template: str, refusal: Exception | None, **values: Any) -> web.Response:
        """A page with a form, and the reason if what was submitted has been refused."""
        if refusal is None:
            return self.render(template, **values)
        return self.render(template, status_of(refusal), error=str(refusal), **values)

    def redirect_to(self, page: str = "", **query: object) -> web.Response:
        return rendering.redirect(rendering.queue_url(self.queue.name, page, **query))

    def _notice(self) -> str:
        count = self.query.get("count", "")
        number = int(count) if count.isascii() and count.isdigit() and len(count) < 12 else 0
        words = _NOTICES.get(self.query.get("done", ""), "")
        return words.format(
            dead_letters=formats.counted(number, "dead letter"),
            messages=formats.counted(number, "message"),
        )


def whole_number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidArgument(f"{name} must be a whole number")
    return int(text)


PageHandler = Callable[[PageRequest], Awaitable[web.Response]]
HandlerT = TypeVar("HandlerT", bound=PageHandler)

PAGES: dict[str, dict[str, tuple[PageHandler, Right | None]]] = {}
"""By path, and then by method. The right is needed on the path's queue."""


def page(method: str, path: str, right: Right | None = None) -> Callable[[HandlerT], HandlerT]:
    def register(show: HandlerT) -> HandlerT:
        PAGES.setdefault(path, {})[method] = show, right
        return show

    return register
