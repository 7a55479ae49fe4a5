"""The numbers in `metrics`, as Prometheus reads them."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate
from typing import TypeVar

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from queue_runtime._model.definitions import QueueStats
from queue_runtime._model.resilience import CircuitState
from queue_runtime.telemetry import metrics
from queue_runtime.telemetry.metrics import Histogram, QueueMetrics

PREFIX = "queue_runtime_"
_LABELS = ("provider", "queue")
_BY_OPERATION = (*_LABELS, "operation")

CLIENT_FAMILIES: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "messages_sent": ("counter", "Messages sent.", _LABELS),
    "messages_received": ("counter", "Messages received.", _LABELS),
    "messages_settled": ("counter", "Messages settled.", _BY_OPERATION),
    "messages_failed": ("counter", "Handlers that raised.", _LABELS),
    "locks_lost": ("counter", "Locks that workers lost.", _LABELS),
    "errors": ("counter", "Failed calls.", (*_BY_OPERATION, "error")),
    "retries": ("counter", "Repeated attempts.", _BY_OPERATION),
    "operation_duration_seconds": ("histogram", "Calls, waiting included.", _BY_OPERATION),
    "message_size_bytes": ("histogram", "Sizes of the bodies sent.", _LABELS),
    "processing_duration_seconds": ("histogram", "Time in a worker's handler.", _LABELS),
    "session_duration_seconds": ("histogram", "How long sessions were held.", _LABELS),
    "active_sessions": ("gauge", "Sessions held now.", _LABELS),
    "queue_depth": ("gauge", "Messages at the last stats() call.", (*_LABELS, "state")),
    "connections": ("gauge", "Open clients.", ("provider",)),
    "circuit_breakers": ("gauge", "Open clients by breaker state.", ("provider", "state")),
}
"""The type, help text and labels of each metric, by its name after `PREFIX`."""

HISTOGRAM_FIELDS = {
    "message_bytes": "message_size_bytes",
    "processing_seconds": "processing_duration_seconds",
    "session_seconds": "session_duration_seconds",
}

F = TypeVar("F", CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily)

_Queues = list[tuple[list[str], QueueMetrics]]

_registered: weakref.WeakSet[CollectorRegistry] = weakref.WeakSet()
_registering = threading.Lock()


def register(registry: CollectorRegistry = REGISTRY) -> None:
    if registry not in _registered:
        with _registering:
            if registry not in _registered:
                if not _reads_our_files(registry):
                    registry.register(ClientCollector())
                _registered.add(registry)


def _reads_our_files(registry: CollectorRegistry) -> bool:
    """Such a registry has this process's numbers already, and would serve them twice."""
    return metrics.in_multiprocess_mode() and any(
        family.name == f"{PREFIX}connections" for family in registry.collect()
    )


class ClientCollector(Collector):
    # A scrape runs on another thread than the clients do, so it walks copies of their dicts.

    def collect(self) -> Iterator[Metric]:
        queues = [
            ([provider, queue], numbers)
            for provider, by_queue in metrics.by_provider.copy().items()
            for queue, numbers in by_queue.copy().items()
        ]
        named = [(labels, numbers) for labels, numbers in queues if labels[1]]
        yield from _calls(queues)
        yield from _queue_gauges(named)
        yield from _histograms(named)
        yield from _failure_counters(queues)
        yield from _connections()


def _family(kind: type[F], name: str) -> F:
    _, text, labels = CLIENT_FAMILIES[name]
    return kind(PREFIX + name, text, labels=labels)


def _calls(queues: _Queues) -> Iterator[Metric]:
    sent, received, settled, errors = (
        _family(CounterMetricFamily, name)
        for name in ("messages_sent", "messages_received", "messages_settled", "errors")
    )
    durations = _family(HistogramMetricFamily, "operation_duration_seconds")
    for labels, numbers in queues:
        if labels[1]:
            sent.add_metric(labels, numbers.sent)
            received.add_metric(labels, numbers.received)
            for action, count in ({"complete": 0} | dict(numbers.settled)).items():
                settled.add_metric([*labels, str(action)], count)
        for (operation, error), count in dict(numbers.errors).items():
            errors.add_metric([*labels, str(operation), error], count)
        for operation, histogram in list(numbers.operation_seconds.items()):
            add_histogram(durations, [*labels, str(operation)], histogram)
    yield from (sent, received, settled, errors, durations)


def _failure_counters(queues: _Queues) -> Iterator[Metric]:
    failed = _family(CounterMetricFamily, "messages_failed")
    lost = _family(CounterMetricFamily, "locks_lost")
    retries = _family(CounterMetricFamily, "retries")
    for labels, numbers in queues:
        if labels[1]:
            failed.add_metric(labels, numbers.handler_failures)
            lost.add_metric(labels, numbers.locks_lost)
        for operation, count in dict(numbers.retries).items():
            retries.add_metric([*labels, str(operation)], count)
    yield from (failed, lost, retries)


def _queue_gauges(queues: _Queues) -> Iterator[Metric]:
    sessions = _family(GaugeMetricFamily, "active_sessions")
    depth = _family(GaugeMetricFamily, "queue_depth")
    for labels, numbers in queues:
        sessions.add_metric(labels, numbers.active_sessions)
        for state, count in depths(numbers.depth):
            depth.add_metric([*labels, state], count)
    yield from (sessions, depth)


def depths(stats: QueueStats | None) -> Iterator[tuple[str, int]]:
    """The number of messages in each state that the provider counts."""
    for state, count in (asdict(stats) if stats else {}).items():
        if count is not None and state not in ("sessions", "halted_sessions"):
            yield state, count


def add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    counts = list(accumulate(histogram.counts))
    if counts[-1]:
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, counts, strict=True)), histogram.total)


def _histograms(queues: _Queues) -> Iterator[Metric]:
    for field, name in HISTOGRAM_FIELDS.items():
        family = _family(HistogramMetricFamily, name)
        for labels, numbers in queues:
            add_histogram(family, labels, getattr(numbers, field))
        yield family


def _connections() -> Iterator[Metric]:
    circuits = Counter((provider, c.state) for c, provider in metrics.circuits.copy().items())
    connections = _family(GaugeMetricFamily, "connections")
    breakers = _family(GaugeMetricFamily, "circuit_breakers")
    for provider in metrics.by_provider.copy():
        connections.add_metric([provider], sum(circuits[provider, s] for s in CircuitState))
        for state in CircuitState:
            breakers.add_metric([provider, state.value], circuits[provider, state])
    yield from (connections, breakers)
