"""The table of pages, and the request that each page is given."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote

from aiohttp import web
from multidict import MultiDict

from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound, Unsupported
from queue_runtime_broker.core.commands import Summary
from queue_runtime_broker.core.subscriptions import subscription_id
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.engine import Engine, QueueInfo
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.stored_messages import StoredMessages
from queue_runtime_broker.frontends.common.access import Forbidden, Key, Right, redacted
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.common.declarations import Declaration, declarations_of
from queue_runtime_broker.frontends.common.statuses import status_of
from queue_runtime_broker.frontends.console import field_labels, formats, rendering
from queue_runtime_broker.frontends.console.monitor import Monitor, TrackedQueue

QUEUE = "/console/queues/{queue}"
TOPIC = "/console/topics/{queue}"
PAGE_ROWS = 25
FORM_REFUSALS = (InvalidArgument, QueueExists, Forbidden, Unsupported)
"""These show a form of settings again. Other errors get a page of their own."""

# A URL can only choose among these, so a crafted link cannot show text of its own.
_NOTICES = {
    "created": "The queue is ready.",
    "saved": "The settings are saved.",
    "sent": "The message is sent.",
    "duplicate": "That id was sent recently, so the copy was dropped.",
    "redriven": "Moved {dead_letters} back to the queue.",
    "deleted": "Deleted {dead_letters}.",
    "erased": "Erased {messages}, copies included.",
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
    root: str
    """The path prefix."""
    path: str
    """Still encoded, and without the prefix."""
    key: Key | None = None
    query: MultiDict[str] = field(default_factory=MultiDict)
    form: MultiDict[str] = field(default_factory=MultiDict)
    found: QueueInfo | None = None
    track: TrackedQueue = field(default_factory=TrackedQueue)
    resumed: bool = False
    """`form` was submitted after the sign-in had ended, and is only to be shown again."""
    checked_field: str | None = None

    @property
    def address(self) -> str:
        query = self.http.rel_url.raw_query_string
        return f"{self.path}?{query}" if query else self.path

    @property
    def form_path(self) -> str | None:
        """The page that has the form which posts to this path: this one, or the one above it."""
        for candidate in (self.path, self.path.rpartition("/")[0]):
            if "GET" in PAGES.get(split_path(candidate)[0], {}):
                return candidate
        return None

    @property
    def is_refresh(self) -> bool:
        """Whether only the page's live regions are wanted."""
        return "X-Live" in self.http.headers

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """A refusal that leaves the block is about this field of the form."""
        self.checked_field = name
        yield
        self.checked_field = None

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

    def text_of(self, error: Exception) -> str:
        """Without the names of queues that the key does not cover."""
        return str(error if self.key is None else redacted(error, self.key.covers))

    def redacted(self, reason: str) -> str:
        """The same for an error that was kept as text."""
        return names.hiding(reason, self.covers)

    async def declarations(self) -> list[Declaration]:
        """Where the configuration declares this page's queue, topic or subscription."""
        name, topic = self.queue.name, self.queue.settings.topic
        found = await declarations_of(self.engine, self.context.declarations, topic or name)
        own = subscription_id(names.subscription_name(name))
        return [each for each in found if not topic or own in each.subscriptions]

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
            "bad_field": None,
        }
        return rendering.html(self.root, template, shared | values, status)

    def render_form(self, template: str, refusal: Exception | None, **values: Any) -> web.Response:
        """A page with a form, and the reason if what was submitted has been refused."""
        if refusal is None:
            return self.render(template, **values)
        named, error = field_labels.reworded(self.text_of(refusal))
        bad_field = self.checked_field or named
        return self.render(template, status_of(refusal), error=error, bad_field=bad_field, **values)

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


def split_path(raw_path: str) -> tuple[str, str | None]:
    """The path as `PAGES` has it, and the name of the queue or topic in it."""
    parts = raw_path.rstrip("/").split("/")
    if len(parts) < 4 or parts[2] not in ("queues", "topics"):
        return "/".join(parts) or "/", None
    name = unquote(parts[3])
    if parts[2] == "topics":
        return "/".join([TOPIC, *parts[4:]]), names.with_topic_prefix(name)
    if names.is_topic(name):
        raise QueueNotFound(f"there is no queue named {name[:300]!r}")
    return "/".join([QUEUE, *parts[4:]]), name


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
