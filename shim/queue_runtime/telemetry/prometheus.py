"""The numbers in `metrics`, as Prometheus reads them."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from queue_runtime._model.resilience import CircuitState
from queue_runtime.telemetry import metrics
from queue_runtime.telemetry.metrics import Histogram, QueueMetrics

_PREFIX = "queue_runtime_"
_LABELS = ["provider", "queue"]

_Queues = list[tuple[list[str], QueueMetrics]]

_registered: weakref.WeakSet[CollectorRegistry] = weakref.WeakSet()
_registering = threading.Lock()


def register(registry: CollectorRegistry = REGISTRY) -> None:
    if registry not in _registered:
        with _registering:
            if registry not in _registered:
                registry.register(ClientCollector())
                _registered.add(registry)


class ClientCollector(Collector):
    # A scrape runs on another thread than the clients do, so it walks copies of their dicts.

    def collect(self) -> Iterator[Metric]:
        queues = [
            ([provider, queue], numbers)
            for provider, by_queue in metrics.by_provider.copy().items()
            for queue, numbers in by_queue.copy().items()
        ]
        named = [(labels, numbers) for labels, numbers in queues if labels[1]]
        yield from calls(queues, _PREFIX, _LABELS)
        yield from _queue_gauges(named)
        yield from _histograms(named)
        yield from _failure_counters(queues)
        yield from _connections()


def calls(queues: _Queues, prefix: str, names: list[str]) -> Iterator[Metric]:
    """The families that clients and servers have in common."""
    by_operation = [*names, "operation"]
    sent = CounterMetricFamily(f"{prefix}messages_sent", "Messages sent.", labels=names)
    received = CounterMetricFamily(f"{prefix}messages_received", "Messages received.", labels=names)
    settled = CounterMetricFamily(
        f"{prefix}messages_settled", "Messages settled.", labels=by_operation
    )
    errors = CounterMetricFamily(
        f"{prefix}errors", "Failed calls.", labels=[*by_operation, "error"]
    )
    durations = HistogramMetricFamily(
        f"{prefix}operation_duration_seconds", "Calls, waiting included.", labels=by_operation
    )
    for labels, numbers in queues:
        if labels[1]:
            sent.add_metric(labels, numbers.sent)
            received.add_metric(labels, numbers.received)
            for action, count in ({"complete": 0} | dict(numbers.settled)).items():
                settled.add_metric([*labels, str(action)], count)
        for (operation, error), count in dict(numbers.errors).items():
            errors.add_metric([*labels, str(operation), error], count)
        for operation, histogram in numbers.operation_seconds.copy().items():
            add_histogram(durations, [*labels, str(operation)], histogram)
    yield from (sent, received, settled, errors, durations)


def _failure_counters(queues: _Queues) -> Iterator[Metric]:
    failed = CounterMetricFamily(
        f"{_PREFIX}messages_failed", "Handlers that raised.", labels=_LABELS
    )
    lost = CounterMetricFamily(f"{_PREFIX}locks_lost", "Locks that workers lost.", labels=_LABELS)
    retries = CounterMetricFamily(
        f"{_PREFIX}retries", "Repeated attempts.", labels=[*_LABELS, "operation"]
    )
    for labels, numbers in queues:
        if labels[1]:
            failed.add_metric(labels, numbers.handler_failures)
            lost.add_metric(labels, numbers.locks_lost)
        for operation, count in dict(numbers.retries).items():
            retries.add_metric([*labels, str(operation)], count)
    yield from (failed, lost, retries)


def _queue_gauges(queues: _Queues) -> Iterator[Metric]:
    sessions = GaugeMetricFamily(f"{_PREFIX}active_sessions", "Sessions held now.", labels=_LABELS)
    depth = GaugeMetricFamily(
        f"{_PREFIX}queue_depth", "Messages at the last stats() call.", labels=[*_LABELS, "state"]
    )
    for labels, numbers in queues:
        sessions.add_metric(labels, numbers.active_sessions)
        for state, count in (asdict(numbers.depth) if numbers.depth else {}).items():
            if count is not None and state not in ("sessions", "halted_sessions"):
                depth.add_metric([*labels, state], count)
    yield from (sessions, depth)


def add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    counts = list(accumulate(histogram.counts))
    if counts[-1]:
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, counts, strict=True)), histogram.total)


def _histograms(queues: _Queues) -> Iterator[Metric]:
    for name, field, text in (
        ("message_size_bytes", "message_bytes", "Sizes of the bodies sent."),
        ("processing_duration_seconds", "processing_seconds", "Time in a worker's handler."),
        ("session_duration_seconds", "session_seconds", "How long sessions were held."),
    ):
        family = HistogramMetricFamily(_PREFIX + name, text, labels=_LABELS)
        for labels, numbers in queues:
            add_histogram(family, labels, getattr(numbers, field))
        yield family


def _connections() -> Iterator[Metric]:
    circuits = Counter((provider, c.state) for c, provider in metrics.circuits.copy().items())
    connections = GaugeMetricFamily(f"{_PREFIX}connections", "Open clients.", labels=["provider"])
    breakers = GaugeMetricFamily(
        f"{_PREFIX}circuit_breakers", "Open clients by breaker state.", labels=["provider", "state"]
    )
    for provider in metrics.by_provider.copy():
        connections.add_metric([provider], sum(circuits[provider, s] for s in CircuitState))
        for state in CircuitState:
            breakers.add_metric([provider, state.value], circuits[provider, state])
    yield from (connections, breakers)
