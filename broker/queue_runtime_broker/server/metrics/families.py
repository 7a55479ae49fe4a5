"""The server's metrics: their names, their help texts and where their values come from."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime.telemetry import metrics
from queue_runtime_broker.engine.persistence.disk import Disk
from queue_runtime_broker.server.metrics.page import Family, Page, entity_label, label
from queue_runtime_broker.server.metrics.queue_counts import Counts
from queue_runtime_broker.server.metrics.report import (
    CPU_SECONDS,
    START_TIME,
    QueueTraffic,
    Report,
    WorkerFigures,
)

_STATES = ("active", "locked", "scheduled", "deferred", "dead_lettered")

Entities = Sequence[tuple[str, Counts | None]]
"""Each one's label, and its counts if it can be read."""


def _named(group: str) -> Callable[[str, str], Family]:
    def family(name: str, help: str) -> Family:
        full_name = f"queue_runtime_{group}_{name}"
        return Family(full_name, "counter" if name.endswith("_total") else "gauge", help)

    return family


_queue, _topic, _server = _named("queue"), _named("topic"), _named("server")

# These two tables give the field of `Counts` that each metric shows.
_OF_QUEUE = {
    _queue("sessions", "Sessions that exist."): "sessions",
    _queue("halted_sessions", "Sessions that a dead letter stops."): "halted_sessions",
    _queue("bytes", "The size of the messages held."): "size",
    _queue("max_messages", "The limit on messages."): "max_messages",
    _queue("max_bytes", "The limit on bytes."): "max_bytes",
    _queue("sent_total", "Messages ever accepted."): "total_sent",
    _queue("completed_total", "Messages ever completed."): "total_completed",
    _queue("dead_lettered_total", "Messages ever dead-lettered."): "total_dead_lettered",
}
_OF_TOPIC = {
    _topic("subscriptions", "Subscriptions that exist."): "subscriptions",
    _topic("scheduled_messages", "Messages that are not due yet."): "scheduled",
    _topic("overdue_messages", "Due, but not yet published."): "active",
    _topic("bytes", "The size of the messages held."): "size",
    _topic("sent_total", "Messages ever accepted."): "total_sent",
}
_OF_PROCESS = [
    Family("process_virtual_memory_bytes", "gauge", "Virtual memory."),
    Family("process_resident_memory_bytes", "gauge", "Resident memory."),
    Family(START_TIME, "gauge", "When the server started, in Unix time."),
    Family(CPU_SECONDS, "counter", "User and system CPU time."),
    Family("process_open_fds", "gauge", "Open file descriptors."),
    Family("process_max_fds", "gauge", "The limit on file descriptors."),
]
_SIZES = Family("queue_runtime_server_message_size_bytes", "histogram", "Sizes sent.")
_DURATIONS = Family(
    "queue_runtime_server_operation_duration_seconds", "histogram", "Calls, waiting included."
)


def add_queues(page: Page, queues: Entities, now_ms: int) -> None:
    """These come from the database, so all servers that share it report the same values."""
    known = _add_up(page, _queue("up", "1 if the queue can be read."), queues)
    states = [(label("state", state), attrgetter(state)) for state in _STATES]
    page.add(
        _queue("messages", "Messages held."),
        [(f"{name},{state}", read(counts)) for name, counts in known for state, read in states],
    )
    page.add(
        _queue("oldest_message_age_seconds", "Of the oldest that waits."),
        [(name, max(0, now_ms - (c.oldest_enqueued_at or now_ms)) / 1000) for name, c in known],
    )
    _add_fields(page, _OF_QUEUE, known)


def add_topics(page: Page, topics: Entities) -> None:
    """A subscription's messages are reported by `add_queues`, under its queue's name."""
    _add_fields(page, _OF_TOPIC, _add_up(page, _topic("up", "1 if the topic can be read."), topics))


def _add_up(page: Page, family: Family, entities: Entities) -> list[tuple[str, Counts]]:
    page.add(family, [(name, counts is not None) for name, counts in entities])
    return [(name, counts) for name, counts in entities if counts is not None]


def _add_fields(page: Page, fields: dict[Family, str], known: list[tuple[str, Counts]]) -> None:
    for family, field in fields.items():
        page.add(family, [(name, getattr(counts, field)) for name, counts in known])


def add_outbox(page: Page, outbox: Iterable[tuple[str, OutboxHealth | None]]) -> None:
    """A queue with no rows reports zeros."""
    messages: list[tuple[str, float]] = []
    ages: list[tuple[str, float]] = []
    for name, rows in outbox:
        entity = entity_label(name)
        waiting, refused = f'{entity},state="waiting"', f'{entity},state="refused"'
        messages += (waiting, rows.waiting if rows else 0), (refused, rows.refused if rows else 0)
        ages.append((waiting, (rows and rows.oldest_waiting_age) or 0))
        ages.append((refused, (rows and rows.oldest_refused_age) or 0))
    page.add(_queue("outbox_messages", "Messages in the outbox."), messages)
    page.add(_queue("outbox_oldest_age_seconds", "Of the oldest one."), ages)


def add_traffic(page: Page, traffic: Iterable[tuple[tuple[str, str], QueueTraffic]]) -> None:
    rows = [(f"{label('protocol', p)},{entity_label(queue)}", t) for (p, queue), t in traffic]
    page.add_histograms(_SIZES, metrics.BYTES, [(labels, t.sizes) for labels, t in rows])
    page.add(_server("messages_sent_total", "Messages sent."), [(at, t.sent) for at, t in rows])
    page.add(
        _server("messages_received_total", "Messages received."),
        [(labels, t.received) for labels, t in rows],
    )
    page.add(
        _server("messages_settled_total", "Messages settled."),
        [
            (f'operation="{action}",{labels}', count)
            for labels, t in rows
            for action, count in ({"complete": 0} | t.settled).items()
        ],
    )
    page.add(
        _server("errors_total", "Failed calls."),
        [
            (f'error="{error}",operation="{operation}",{labels}', count)
            for labels, t in rows
            for (operation, error), count in t.errors.items()
        ],
    )
    durations = [
        (f'operation="{operation}",{labels}', histogram)
        for labels, t in rows
        for operation, histogram in t.seconds.items()
    ]
    page.add_histograms(_DURATIONS, metrics.SECONDS, durations)


def add_disk(page: Page, disk: Disk) -> None:
    """Adds nothing if the broker cannot measure the database's disk."""
    if (space := disk.space) is not None:
        page.add_one(_server("disk_free_bytes", "Room left for the database."), space.free)
        page.add_one(_server("disk_reserve_bytes", "Room kept for draining."), space.reserve)
        page.add_one(_server("disk_full", "1 if sends are refused for lack of room."), disk.full)


def add_server(page: Page, report: Report, database_is_up: bool) -> None:
    page.add_one(_server("connections", "Open connections."), report.connections)
    page.add_one(_server("database_up", "1 if it answers."), database_is_up)
    if (expiry := report.certificate_expiry) is not None:
        name = "certificate_expiry_timestamp_seconds"
        page.add_one(_server(name, "When the TLS certificate in use expires."), expiry)
    page.add(
        _server("reload_failed", "1 if new files were refused."),
        [(label("what", what), failed) for what, failed in report.reload_failed.items()],
    )
    for family in _OF_PROCESS:
        if family.name in report.process:
            page.add_one(family, report.process[family.name])
    alone = WorkerFigures(True, 0, report.connections, report.process.get(CPU_SECONDS, 0))
    workers = [(label("worker", n), each) for n, each in (report.workers or {"1": alone}).items()]
    for family, field in {
        _server("worker_up", "1 if the worker is serving."): "up",
        _server("worker_restarts_total", "Times that it was replaced."): "restarts",
        _server("worker_connections", "Its open connections."): "connections",
        _server("worker_cpu_seconds_total", "Its CPU time."): "cpu_seconds",
    }.items():
        page.add(family, [(name, getattr(figures, field)) for name, figures in workers])
