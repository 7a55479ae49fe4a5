"""One process's own figures, in a form that can be sent to another process and added up."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from queue_runtime.telemetry.metrics import Histogram, QueueMetrics

K = TypeVar("K")
V = TypeVar("V")

CPU_SECONDS = "process_cpu_seconds_total"
START_TIME = "process_start_time_seconds"


class QueueTraffic(Struct, array_like=True, gc=False):
    """One protocol's calls to one queue. A histogram is its buckets' counts and then its sum."""

    sent: int
    received: int
    settled: dict[str, int]
    errors: dict[tuple[str, str], int]
    seconds: dict[str, list[float]]
    sizes: list[float]

    @classmethod
    def of(cls, metrics: QueueMetrics) -> "QueueTraffic":
        return cls(
            metrics.sent,
            metrics.received,
            {str(action): count for action, count in metrics.settled.items()},
            {(str(operation), error): n for (operation, error), n in metrics.errors.items()},
            {str(operation): _flat(each) for operation, each in metrics.operation_seconds.items()},
            _flat(metrics.message_bytes),
        )

    def __add__(self, other: "QueueTraffic") -> "QueueTraffic":
        return QueueTraffic(
            self.sent + other.sent,
            self.received + other.received,
            _merged(self.settled, other.settled, int.__add__),
            _merged(self.errors, other.errors, int.__add__),
            _merged(self.seconds, other.seconds, _added),
            _added(self.sizes, other.sizes),
        )


class WorkerFigures(Struct):
    up: bool
    restarts: int
    connections: int
    cpu_seconds: float


class Report(Struct):
    traffic: dict[tuple[str, str], QueueTraffic] = field(default_factory=dict)
    """By protocol and queue."""
    process: dict[str, float] = field(default_factory=dict)
    """The standard `process_` metrics, by name."""
    connections: int = 0
    certificate_expiry: float | None = None
    reload_failed: dict[str, bool] = field(default_factory=dict)
    workers: dict[str, WorkerFigures] = field(default_factory=dict)

    def __add__(self, other: "Report") -> "Report":
        """Counts add up. Of the other figures, the worst is kept."""
        process = _merged(self.process, other.process, lambda a, b: a + b)
        if starts := [r.process[START_TIME] for r in (self, other) if START_TIME in r.process]:
            process[START_TIME] = min(starts)
        expiries = filter(None, (self.certificate_expiry, other.certificate_expiry))
        return Report(
            _merged(self.traffic, other.traffic, QueueTraffic.__add__),
            process,
            self.connections + other.connections,
            min(expiries, default=None),
            _merged(self.reload_failed, other.reload_failed, max),
            self.workers | other.workers,
        )

    def counters(self) -> "Report":
        """What must still be counted once the process has ended, so that no counter falls."""
        cpu = {name: value for name, value in self.process.items() if name == CPU_SECONDS}
        return Report(self.traffic, cpu)

    def without(self, queues: Collection[str]) -> "Report":
        return replace(self, traffic={k: v for k, v in self.traffic.items() if k[1] not in queues})


def process_figures() -> dict[str, float]:
    """Empty on a system without /proc."""
    from prometheus_client import ProcessCollector

    families = ProcessCollector(registry=None).collect()
    return {sample.name: sample.value for family in families for sample in family.samples}


def _flat(histogram: Histogram) -> list[float]:
    return [*histogram.counts, histogram.total]


def _added(first: Iterable[float], second: Iterable[float]) -> list[float]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _merged(first: dict[K, V], second: dict[K, V], add: Callable[[V, V], V]) -> dict[K, V]:
    return first | {k: add(first[k], v) if k in first else v for k, v in second.items()}
