"""What the clients of this process have done, as plain numbers.

Counting is on every call's path, so nothing here takes a lock or knows Prometheus; a collector
reads these numbers when it is scraped.
"""

import os
import weakref
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from queue_runtime._model.definitions import TOPIC_PREFIX, QueueStats
from queue_runtime._model.resilience import Circuit

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
BYTES = tuple(4**power for power in range(3, 14))

MULTIPROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

MAX_QUEUES = 1_000
OTHER_QUEUES = "(other)"
"""The label shared by queues past `MAX_QUEUES`. No queue can have this name."""


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class QueueMetrics:
    def __init__(self) -> None:
        self.sent = 0
        self.received = 0
        self.settled: Counter[str] = Counter()
        self.handler_failures = 0
        self.locks_lost = 0
        self.active_sessions = 0
        self.depth: QueueStats | None = None
        self.errors: Counter[tuple[str, str]] = Counter()
        self.retries: Counter[str] = Counter()
        self.operation_seconds: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.message_bytes = Histogram(BYTES)
        self.processing_seconds = Histogram()
        self.session_seconds = Histogram()


class ProviderMetrics(dict[str, QueueMetrics]):
    """A queue's or topic's name → its numbers. Calls that concern no one queue count under ''."""

    def __init__(self, new: Callable[[str], QueueMetrics] = lambda queue: QueueMetrics()) -> None:
        self._new = new

    def __missing__(self, queue: str) -> QueueMetrics:
        label = queue if len(self) < MAX_QUEUES else OTHER_QUEUES
        return self.get(label) or self.setdefault(label, self._new(label))


class _ClientMetrics(ProviderMetrics):
    """A client counts a topic under its plain name. A server keeps the two kinds apart."""

    def __missing__(self, queue: str) -> QueueMetrics:
        if queue.startswith(TOPIC_PREFIX):
            return self[queue.removeprefix(TOPIC_PREFIX)]
        return super().__missing__(queue)


class Recorder:
    """Where the numbers are kept. This one has them only in memory."""

    def new_queue(self, provider: str, queue: str) -> QueueMetrics:
        return QueueMetrics()

    def clients_changed(self, provider: str) -> None:
        """A client was opened or closed."""


class _ByProvider(dict[str, ProviderMetrics]):
    def __missing__(self, provider: str) -> ProviderMetrics:
        made = _ClientMetrics(lambda queue: recorder.new_queue(provider, queue))
        return self.setdefault(provider, made)


def in_multiprocess_mode() -> bool:
    return MULTIPROCESS_VARIABLE in os.environ


def client_opened(circuit: Circuit, provider: str) -> None:
    circuits[circuit] = provider
    recorder.clients_changed(provider)


def client_closed(circuit: Circuit, provider: str) -> None:
    circuits.pop(circuit, None)
    recorder.clients_changed(provider)


recorder = Recorder()
by_provider = _ByProvider()
circuits: weakref.WeakKeyDictionary[Circuit, str] = weakref.WeakKeyDictionary()
"""The breaker of each open client → the name of its provider."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=circuits.clear)
    os.register_at_fork(after_in_child=by_provider.clear)
