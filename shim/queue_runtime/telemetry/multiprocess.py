"""Client metrics in `prometheus_client`'s multiprocess mode, as under gunicorn.

In that mode a scrape reads files, which only the library's own metric objects write. The classes
here count as those in `metrics` do, and pass each change on to such an object at once, so that a
worker that is killed takes no numbers with it.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import prometheus_client

from queue_runtime._model.resilience import CircuitState
from queue_runtime.telemetry import metrics, prometheus
from queue_runtime.telemetry.metrics import Histogram, QueueMetrics

_COUNTERS = {
    "sent": "messages_sent",
    "received": "messages_received",
    "handler_failures": "messages_failed",
    "locks_lost": "locks_lost",
}

_breakers_written: dict[str, Counter[CircuitState]] = {}


@cache
def _metric(name: str) -> Any:
    """It is in no registry, because `MultiProcessCollector` finds it in the files."""
    kind, text, labels = prometheus.CLIENT_FAMILIES[name]
    arguments = prometheus.PREFIX + name, text, labels
    if kind == "counter":
        return prometheus_client.Counter(*arguments, registry=None)
    if kind == "histogram":
        bounds = metrics.BYTES if name.endswith("_bytes") else metrics.SECONDS
        return prometheus_client.Histogram(*arguments, registry=None, buckets=bounds)
    # Every worker sees the same queue, so their readings of its depth do not add up.
    if name == "queue_depth":
        return prometheus_client.Gauge(*arguments, registry=None, multiprocess_mode="mostrecent")
    return prometheus_client.Gauge(*arguments, registry=None, multiprocess_mode="livesum")


@contextmanager
def _never_failing() -> Iterator[None]:
    """A send that has been stored must not fail because its count cannot be written."""
    try:
        yield
    except OSError as error:
        _warn_once(error.strerror)


@cache
def _warn_once(reason: str | None) -> None:
    logging.getLogger("queue_runtime").warning(
        "cannot write metrics to %s: %s",
        metrics.MULTIPROCESS_VARIABLE,
        reason,
        extra={"event": "metrics_not_written"},
    )


def _add(name: str, labels: tuple[str, ...], amount: int) -> None:
    with _never_failing():
        # Two threads that count at once can make a number step back.
        _metric(name).labels(*labels).inc(max(0, amount))


def _set(name: str, labels: tuple[str, ...], value: int) -> None:
    with _never_failing():
        _metric(name).labels(*labels).set(value)


def write_breakers(provider: str) -> None:
    states = Counter(c.state for c, name in metrics.circuits.copy().items() if name == provider)
    if states != _breakers_written.get(provider):
        _breakers_written[provider] = states
        _set("connections", (provider,), states.total())
        for state in CircuitState:
            _set("circuit_breakers", (provider, state.value), states[state])


class _SharedHistogram(Histogram):
    __slots__ = ("_labels", "_name")

    def __init__(self, name: str, labels: tuple[str, ...], like: Histogram) -> None:
        super().__init__(like.bounds)
        self._name, self._labels = name, labels

    def observe(self, value: float) -> None:
        super().observe(value)
        with _never_failing():
            _metric(self._name).labels(*self._labels).observe(value)


class _SharedDurations(defaultdict[str, Histogram]):
    def __init__(self, labels: tuple[str, str]) -> None:
        super().__init__()
        self._labels = labels

    def __missing__(self, operation: str) -> Histogram:
        labels = (*self._labels, operation)
        made = _SharedHistogram("operation_duration_seconds", labels, Histogram())
        return self.setdefault(operation, made)

    def __getitem__(self, operation: str) -> Histogram:
        # Every call ends here, and only a call opens or closes a breaker.
        write_breakers(self._labels[0])
        return super().__getitem__(operation)


class _SharedCounts(Counter[Any]):
    def __init__(self, name: str, labels: tuple[str, str]) -> None:
        super().__init__()
        self._name, self._labels = name, labels

    def __setitem__(self, key: str | tuple[str, ...], count: int) -> None:
        more_labels = key if isinstance(key, tuple) else (key,)
        _add(self._name, (*self._labels, *more_labels), count - self[key])
        super().__setitem__(key, count)


class SharedQueueMetrics(QueueMetrics):
    _labels: tuple[str, str] | None = None

    def __init__(self, provider: str, queue: str) -> None:
        super().__init__()
        labels = provider, queue
        self.settled = _SharedCounts("messages_settled", labels)
        self.errors = _SharedCounts("errors", labels)
        self.retries = _SharedCounts("retries", labels)
        self.operation_seconds = _SharedDurations(labels)
        for field, name in prometheus.HISTOGRAM_FIELDS.items():
            setattr(self, field, _SharedHistogram(name, labels, getattr(self, field)))
        if queue:
            self._labels = labels
            # A series that starts at zero lets Prometheus see its first increase.
            self.settled["complete"] = 0
            for field in (*_COUNTERS, "active_sessions"):
                setattr(self, field, 0)

    def __setattr__(self, field: str, value: Any) -> None:
        if labels := self._labels:
            if field in _COUNTERS:
                _add(_COUNTERS[field], labels, value - getattr(self, field))
            elif field == "active_sessions":
                _set(field, labels, value)
            elif field == "depth":
                for state, count in prometheus.depths(value):
                    _set("queue_depth", (*labels, state), count)
        super().__setattr__(field, value)


class _FileRecorder(metrics.Recorder):
    def new_queue(self, provider: str, queue: str) -> QueueMetrics:
        return SharedQueueMetrics(provider, queue)

    def clients_changed(self, provider: str) -> None:
        write_breakers(provider)


def start_if_configured() -> None:
    """Call this before a client counts anything."""
    if metrics.in_multiprocess_mode():
        metrics.recorder = _FileRecorder()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_breakers_written.clear)
