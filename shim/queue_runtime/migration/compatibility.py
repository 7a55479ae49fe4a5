"""What a migration would lose or change, judging by capabilities and a survey of the messages."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from queue_runtime._crypto import envelope
from queue_runtime._crypto.errors import VerificationFailed
from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._providers.migration import USE_STATE, NoSurvey
from queue_runtime.errors import InvalidArgument, MessageTooLarge
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Item, Kind
from queue_runtime.migration.results import Finding

_TOO_LARGE = "handle them at the source, or choose a target with a higher limit"
_STALE = (
    'set the consumers\' freshness to "enqueue", or raise their max_message_age; '
    "then tell this command with --max-message-age"
)


class Survey:
    """Counts the messages that the target would treat differently, keeping none of them."""

    def __init__(
        self,
        source: QueueDefinition,
        chosen: QueueDefinition,
        target: MigrationEndpoint,
        max_age: float | None,
    ) -> None:
        self.kinds: Counter[Kind] = Counter()
        self.largest = self.size = 0
        self._source = source
        self._chosen = chosen
        self._target = target
        self._max_age = max_age
        self._found: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def raise_size_limit(self, max_message_bytes: int) -> None:
        self._chosen = replace(self._chosen, max_message_bytes=max_message_bytes)

    def add(self, item: Item) -> None:
        self.kinds[item.kind] += 1
        size = item.size
        self.largest, self.size = max(self.largest, size), self.size + size
        for problem in self._problems(item):
            self._found[problem] += 1
            self._examples.setdefault(problem, item.message.message_id)

    def findings(self) -> Iterator[Finding]:
        if which := self._which("large"):
            text = f"too large for the target, and so left behind with their sessions: {which}"
            yield Finding("loss", "size limit", text, _TOO_LARGE)
        if which := self._which("invalid"):
            text = f"with a field that the target refuses, and so left behind: {which}"
            yield Finding("loss", "fields", text, "handle them at the source")
        if which := self._which("long"):
            minutes = self._target.traits.longest_delay_seconds / 60
            text = (
                f"due in over {minutes:g} minutes, and early for any but this library's "
                f"receivers: {which}"
            )
            yield Finding("loss", "long schedules", text, USE_STATE)
        if which := self._which("stale"):
            text = f"encrypted over {self._max_age:g} seconds ago, and so stale on arrival: {which}"
            yield Finding("loss", "stale messages", text, _STALE)
        if which := self._which("expired"):
            text = f"past their time to live, and so expired on arrival: {which}"
            yield Finding("note", "retention", text, "for a file, --fresh starts it again")

    def _which(self, problem: str) -> str:
        if not (count := self._found[problem]):
            return ""
        first = repr(self._examples[problem])
        return f"message {first}" if count == 1 else f"{count:,} messages, such as {first}"

    def _problems(self, item: Item) -> Iterator[str]:
        try:
            self._check(item)
        except MessageTooLarge:
            yield "large"
        except InvalidArgument:
            yield "invalid"
        if item.kind is Kind.DEAD_LETTER:
            return
        now = self._target.now()
        ahead = item.available_at.timestamp() - now
        is_long = item.kind is Kind.SCHEDULED and ahead > self._target.traits.longest_delay_seconds
        if is_long and not self._source.sessions:
            yield "long"
        if (ttl := item.ttl(self._source)) and ahead + ttl <= 0:
            yield "expired"
        if self._max_age is not None and _encrypted_age(item.message.body, now) > self._max_age:
            yield "stale"

    def _check(self, item: Item) -> None:
        message, relay = item.outgoing(
            self._source, can_defer=False, any_fields=self._target.traits.accepts_any_fields
        )
        if item.size > self._chosen.max_message_bytes:
            raise MessageTooLarge
        self._target.traits.check_message(message, relay, self._chosen)


def _encrypted_age(body: bytes, now: float) -> float:
    try:
        return now - envelope.parse(body).due_at_ms / 1000 if envelope.is_encrypted(body) else 0
    except VerificationFailed:
        return 0


def unknowns(no_survey: NoSurvey, max_age: float | None) -> Iterator[Finding]:
    """What a survey would have found out, for a source that allows none."""
    why = f"unknown, as {no_survey.reason}"
    yield Finding(
        "unknown",
        "size limit",
        f"whether any message is too large is {why}",
        "one that is stays at the source, and is reported",
    )
    yield Finding(
        "unknown",
        "long schedules",
        f"when delayed messages are due is {why}",
        no_survey.way_out_for_delays,
    )
    if max_age is not None:
        text = f"whether any encrypted message would arrive stale is {why}"
        yield Finding("unknown", "stale messages", text, _STALE)


def missing_features(
    source: QueueDefinition,
    counts: QueueStats,
    has_state: bool,
    keeps_long: bool,
    target: MigrationEndpoint,
) -> Iterator[Finding]:
    """`has_state`: the source may hold session state. `keeps_long`: it has no retention limit."""
    can = target.capabilities.supports
    retention = target.capabilities.limits.get("retention_seconds")
    if retention and keeps_long and (source.ttl is None or source.ttl > retention):
        text = f"{target.name} deletes messages and dead letters after {retention / 86400:g} days"
        yield Finding("loss", "retention", text, "consume them sooner, or move to the broker")
    if source.sessions and has_state and not can("session_state"):
        text = "the target keeps no session state, so any stays behind"
        yield Finding("loss", "session state", text, USE_STATE)
    if source.sessions and counts.scheduled and not can("session_scheduling"):
        text = "the target cannot schedule in a session, so scheduled messages stay until due"
        yield Finding("loss", "long schedules", text, f"{USE_STATE}, or --follow until then")
    if counts.deferred and not can("defer"):
        text = "the target cannot defer, so deferred messages arrive as waiting ones"
        yield Finding("loss", "deferred messages", text, USE_STATE)
    elif counts.deferred:
        text = "deferred messages get new sequence numbers"
        yield Finding("note", "deferred messages", text, "the run prints the old and the new")
    if source.duplicate_window:
        text = "the ids that the source remembers do not move, so a resend to the target is new"
        yield Finding("note", "duplicate window", text, "let producers finish retrying first")
