"""What a migration would lose or change, judging by capabilities and a survey of the messages."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from queue_runtime._crypto import envelope
from queue_runtime._crypto.errors import VerificationFailed
from queue_runtime._model.definitions import QueueStats
from queue_runtime._model.topics import split_subscription_path
from queue_runtime._providers.migration import USE_STATE, NoSurvey
from queue_runtime.errors import InvalidArgument, MessageTooLarge, QueueError
from queue_runtime.migration.differences import Tally, which_messages
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Item, Kind
from queue_runtime.migration.losses import spelled
from queue_runtime.migration.placement import Placement
from queue_runtime.migration.results import Finding

_TOO_LARGE = "handle them at the source, or choose a target with a higher limit"
_STALE = (
    'set the consumers\' freshness to "enqueue", or raise their max_message_age; '
    "then tell this command with --max-message-age"
)
_REPLAYS = "it matters only with track_nonces: let consumers empty the source first, or turn it off"


class Survey:
    """Counts the messages that the target would treat differently, keeping none of them."""

    def __init__(self, placement: Placement, max_age: float | None) -> None:
        self.kinds: Counter[Kind] = Counter()
        self.largest = self.size = 0
        self.size_limit = placement.plan.target.max_message_bytes
        self.placement = placement
        self._source = placement.plan.source
        self._target = placement.target
        self._max_age = max_age
        self._found: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._differences = Tally()

    def add(self, item: Item) -> None:
        self.kinds[item.kind] += 1
        size = item.size
        self.largest, self.size = max(self.largest, size), self.size + size
        for problem in self._problems(item):
            self._found[problem] += 1
            self._examples.setdefault(problem, item.message.message_id)

    def findings(self) -> Iterator[Finding]:
        for kind, parts, which in self._differences.described():
            text = f"{self.placement.reader} will not see {parts} as before: {which}"
            yield Finding("loss", kind, text, _way_out(self._target))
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
        if which := self._which("replay"):
            text = (
                "encrypted copies of a publish, which consumers that track nonces can no longer "
                f"tell from its other copies, and so dead-letter as replays: {which}"
            )
            yield Finding("loss", "replays", text, _REPLAYS)
        if which := self._which("expired"):
            text = f"past their time to live, and so expired on arrival: {which}"
            yield Finding("note", "retention", text, "for a file, --fresh starts it again")

    def _which(self, problem: str) -> str:
        count = self._found[problem]
        return which_messages(count, self._examples[problem]) if count else ""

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
        # A route cannot be carried: any sender could then give a replay a route of its own.
        loses_scope = item.message._route or self._leaves_subscription
        if loses_scope and envelope.is_encrypted(item.message.body):
            yield "replay"

    @property
    def _leaves_subscription(self) -> bool:
        plan = self.placement.plan
        to_queue = plan.kind == "queue" or plan._backlog_goes_to is not None
        return to_queue and split_subscription_path(plan.source.name) is not None

    def _check(self, item: Item) -> None:
        outgoing = self.placement.outgoing(item)
        if item.size > self.size_limit and outgoing.side_queue is None:
            raise MessageTooLarge
        self._differences.add(item.message.message_id, self.placement.differences(outgoing))


def _way_out(target: MigrationEndpoint) -> str:
    if not target.keeps_details:
        return "upgrade the target's server"
    return "check that no program needs it, or move to the broker, which keeps everything"


def _encrypted_age(body: bytes, now: float) -> float:
    try:
        return now - envelope.parse(body).due_at_ms / 1000 if envelope.is_encrypted(body) else 0
    except VerificationFailed:
        return 0


def unknowns(no_survey: NoSurvey, placement: Placement, max_age: float | None) -> Iterator[Finding]:
    """What a survey would have found out, for a source that allows none."""
    why = f"unknown, as {no_survey.reason}"
    possible = Tally()
    with contextlib.suppress(QueueError):
        specimen = placement.outgoing(Item(no_survey.specimen(), Kind.WAITING, 0, "specimen"))
        possible.add("", placement.differences(specimen))
    for kind, parts, _ in possible.described():
        text = (
            f"{placement.reader} would not see {parts} as before; "
            f"whether a message has the like is {why}"
        )
        way_out = f"one that has stays at the source, unless the loss {spelled(kind)} is accepted"
        yield Finding("unknown", kind, text, way_out)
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
    placement: Placement,
    counts: QueueStats,
    has_state: bool,
    keeps_long: bool,
) -> Iterator[Finding]:
    """`has_state`: the source may hold session state. `keeps_long`: it has no retention limit."""
    source, target = placement.plan.source, placement.target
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
    yield from _side_queues(placement, counts)
    if counts.deferred and not placement.plan.deferred_go_to:
        text = "deferred messages get new sequence numbers"
        yield Finding("note", "deferred messages", text, "the run prints the old and the new")
    is_fifo = source.sessions and placement.plan._source_details.sqs.message_retention_period
    if source.duplicate_window or is_fifo:
        text = "the ids that the source remembers do not move, so a resend to the target is new"
        yield Finding("note", "duplicate window", text, "let producers finish retrying first")
    if sdk := target.traits.sdk:
        text = (
            f"for {sdk}, a message's enqueue time and delivery count start again; this library "
            "reads the old ones from an added property, `queue-runtime`"
        )
        yield Finding("note", "history", text, "the broker carries both on for every program")


def _side_queues(placement: Placement, counts: QueueStats) -> Iterator[Finding]:
    plan, target = placement.plan, placement.target
    if target.traits.receives_to_place:
        why = f"{target.name} would show them to consumers before they could be settled"
        way_outs = ("if no consumer runs at the target until this ends, pass --in-place",) * 2
    else:
        why = "the target queue has no place for them"
        way_outs = "give the target queue a redrive policy", USE_STATE
    for topic, queue, count, way_out in (
        ("dead letters", plan.dead_letters_go_to, counts.dead_lettered, way_outs[0]),
        ("deferred messages", plan.deferred_go_to, counts.deferred, way_outs[1]),
    ):
        is_linked = topic == "dead letters" and plan._source_details.dead_letter_queue
        if queue is not None and (count or not is_linked):
            which = topic if count else f"any {topic}"
            text = f"{which} go to the queue {queue!r} as waiting messages, since {why}"
            yield Finding("loss" if count else "note", topic, text, way_out)
