"""The server's metrics in Prometheus's text format."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime.telemetry import prometheus
from queue_runtime.telemetry.metrics import QueueMetrics
from queue_runtime_broker.core.commands import Summary
from queue_runtime_broker.engine.names import is_topic, without_topic_prefix
from queue_runtime_broker.engine.persistence.disk import Disk
from queue_runtime_broker.server.credentials import Credentials

_QUEUE = "queue_runtime_queue_"
_TOPIC = "queue_runtime_topic_"
_SERVER = "queue_runtime_server_"

_STATES = ("active", "locked", "scheduled", "deferred", "dead_lettered")

_Kind = type[GaugeMetricFamily | CounterMetricFamily]
_Figure = tuple[_Kind, str, str, Callable[[Summary], float | None]]
"""A metric's type, the end of its name, its help text, and how to read it."""


class _Fixed(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Page:
    """A scrape's text. Families may come in parts, and each one's lines end up together."""

    def __init__(self) -> None:
        self._texts: dict[str, bytearray] = {}

    def add(self, families: Iterable[Metric]) -> None:
        for family in families:
            if family.samples:
                text = generate_latest(_Fixed([_with_topic_labels(family)]))
                if family.name in self._texts:
                    _help, _type, samples = text.split(b"\n", 2)
                    self._texts[family.name] += samples
                else:
                    self._texts[family.name] = bytearray(text)

    def pieces(self) -> list[bytes]:
        return list(map(bytes, self._texts.values()))


def of_process() -> Iterable[Metric]:
    return ProcessCollector(registry=None).collect()


def _with_topic_labels(family: Metric) -> Metric:
    """A topic is counted as a queue is, and is shown with the label `topic` in place of `queue`."""
    for index, sample in enumerate(family.samples):
        if is_topic(sample.labels.get("queue", "")):
            labels = dict(sample.labels)
            labels["topic"] = without_topic_prefix(labels.pop("queue"))
            family.samples[index] = sample._replace(labels=labels)
    return family


def of_queues(queues: Mapping[str, Summary | None], now_ms: int) -> Iterator[Metric]:
    """These come from the database, so all servers that share it report the same values."""
    up = GaugeMetricFamily(f"{_QUEUE}up", "1 if the queue can be read.", labels=["queue"])
    messages = GaugeMetricFamily(f"{_QUEUE}messages", "Messages held.", labels=["queue", "state"])
    known = {name: summary for name, summary in queues.items() if summary is not None}
    for name in queues:
        up.add_metric([name], name in known)
    for name, summary in known.items():
        for state in _STATES:
            messages.add_metric([name, state], getattr(summary, state))
    yield from (up, messages)

    def oldest_age(summary: Summary) -> float:
        oldest = summary.oldest_enqueued_at
        return 0 if oldest is None else max(0, now_ms - oldest) / 1000

    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    figures: list[_Figure] = [
        (gauge, "oldest_message_age_seconds", "Of the oldest that waits.", oldest_age),
        (gauge, "sessions", "Sessions that exist.", lambda s: s.sessions),
        (
            gauge,
            "halted_sessions",
            "Sessions that a dead letter stops.",
            lambda s: s.halted_sessions,
        ),
        (gauge, "bytes", "The size of the messages held.", lambda s: s.size),
        (gauge, "max_messages", "The limit on messages.", lambda s: s.settings.max_messages),
        (gauge, "max_bytes", "The limit on bytes.", lambda s: s.settings.max_bytes),
        (counter, "sent", "Messages ever accepted.", lambda s: s.total_sent),
        (counter, "completed", "Messages ever completed.", lambda s: s.total_completed),
        (counter, "dead_lettered", "Messages ever dead-lettered.", lambda s: s.total_dead_lettered),
    ]
    yield from _families(_QUEUE, figures, known)


def of_topics(
    topics: Mapping[str, Summary | None], subscriptions: Mapping[str, int]
) -> Iterator[Metric]:
    """A subscription's messages are reported by `of_queues`, under its queue's name."""
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    up = gauge(f"{_TOPIC}up", "1 if the topic can be read.", labels=["queue"])
    subscribed = gauge(f"{_TOPIC}subscriptions", "Subscriptions that exist.", labels=["queue"])
    for name, summary in topics.items():
        up.add_metric([name], summary is not None)
        if name in subscriptions:
            subscribed.add_metric([name], subscriptions[name])
    yield from (up, subscribed)
    figures: list[_Figure] = [
        (gauge, "scheduled_messages", "Messages that are not due yet.", lambda s: s.scheduled),
        (gauge, "overdue_messages", "Due, but not yet published.", lambda s: s.active),
        (gauge, "bytes", "The size of the messages held.", lambda s: s.size),
        (counter, "sent", "Messages ever accepted.", lambda s: s.total_sent),
    ]
    yield from _families(_TOPIC, figures, topics)


def _families(
    stem: str, figures: Iterable[_Figure], summaries: Mapping[str, Summary | None]
) -> Iterator[Metric]:
    for kind, suffix, text, read in figures:
        family = kind(stem + suffix, text, labels=["queue"])
        for name, summary in summaries.items():
            if summary is not None and (value := read(summary)) is not None:
                family.add_metric([name], value)
        yield family


def of_outbox(queues: Iterable[str], outbox: Iterable[OutboxHealth]) -> Iterator[Metric]:
    """A queue with no rows reports zeros. A deleted queue is reported while it has rows."""
    stem, labels = f"{_QUEUE}outbox_", ["queue", "state"]
    messages = GaugeMetricFamily(f"{stem}messages", "Messages in the outbox.", labels=labels)
    ages = GaugeMetricFamily(f"{stem}oldest_age_seconds", "Of the oldest one.", labels=labels)
    empty = {name: OutboxHealth(name, 0, None, 0, None) for name in queues}
    for name, each in (empty | {each.queue: each for each in outbox}).items():
        messages.add_metric([name, "waiting"], each.waiting)
        messages.add_metric([name, "refused"], each.refused)
        ages.add_metric([name, "waiting"], each.oldest_waiting_age or 0)
        ages.add_metric([name, "refused"], each.oldest_refused_age or 0)
    yield from (messages, ages)


def of_traffic(queues: list[tuple[list[str], QueueMetrics]]) -> Iterator[Metric]:
    """`queues` has the protocol and the name of each, and its numbers."""
    labels = ["protocol", "queue"]
    sizes = HistogramMetricFamily(f"{_SERVER}message_size_bytes", "Sizes sent.", labels=labels)
    for values, numbers in queues:
        prometheus.add_histogram(sizes, values, numbers.message_bytes)
    yield sizes
    yield from prometheus.calls(queues, _SERVER, "protocol")


def of_disk(disk: Disk) -> Iterator[Metric]:
    """Yields nothing if the broker cannot measure the database's disk."""
    if (space := disk.space) is not None:
        gauge, name = GaugeMetricFamily, f"{_SERVER}disk_"
        yield gauge(f"{name}free_bytes", "Room left for the database.", space.free)
        yield gauge(f"{name}reserve_bytes", "Room kept for draining.", space.reserve)
        yield gauge(f"{name}full", "1 if sends are refused for lack of room.", int(disk.full))


def of_credentials(credentials: Credentials) -> Iterator[Metric]:
    if (expiry := credentials.certificate_expiry) is not None:
        name = f"{_SERVER}certificate_expiry_timestamp_seconds"
        yield GaugeMetricFamily(name, "When the TLS certificate in use expires.", expiry)
    failed = GaugeMetricFamily(
        f"{_SERVER}reload_failed", "1 if new files were refused.", labels=["what"]
    )
    for what, has_failed in credentials.failed.items():
        failed.add_metric([what], has_failed)
    yield failed


def of_server(connections: int, database_is_up: bool) -> Iterator[Metric]:
    yield GaugeMetricFamily(f"{_SERVER}connections", "Open connections.", connections)
    yield GaugeMetricFamily(f"{_SERVER}database_up", "1 if it answers.", int(database_is_up))
