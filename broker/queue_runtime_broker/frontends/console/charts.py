"""Samples as SVG geometry, on a canvas of 1000 by 100 that the page stretches."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from queue_runtime_broker.frontends.console import formats
from queue_runtime_broker.frontends.console.monitor import Sample

_MINUTE_MS = 60_000
_MOST_MINUTES = 10
_AGES = (2, 4, 10, 20, 40, 60, 120, 240, 600, 1200, 2400, 3600, 7200, 14400, 43200, 86400)
_SPARK_SAMPLES = 60


class Line(NamedTuple):
    name: str
    style: str
    latest: str
    points: str
    area: str


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    ticks: list[str]
    span: str
    unsampled: int
    """The width at the left for which there are no samples."""


def combined(tracks: Iterable[Iterable[Sample]]) -> list[Sample]:
    """Several queues as one: their sums, and the greatest age."""
    by_time: dict[int, list[Sample]] = defaultdict(list)
    for samples in tracks:
        for sample in samples:
            by_time[sample.time].append(sample)
    totals = []
    for time in sorted(by_time):
        _, depth, sent, completed, dead, age = zip(*by_time[time], strict=True)
        totals.append(Sample(time, sum(depth), sum(sent), sum(completed), sum(dead), max(age)))
    return totals


def charts_of(samples: Sequence[Sample]) -> list[Chart]:
    covered = samples[-1].time - samples[0].time if samples else 0
    span = min(max(1, covered // _MINUTE_MS), _MOST_MINUTES) * _MINUTE_MS
    samples = [sample for sample in samples if samples[-1].time - sample.time <= span]
    unsampled = max(0, 1000 - covered * 1000 // span)

    def chart(
        title: str,
        names: dict[str, str],
        shown: Callable[[float], str],
        round_up: Callable[[float], float],
    ) -> Chart:
        top = round_up(max((getattr(s, field) for s in samples for field in names), default=0))
        lines = [_line(samples, field, name, span, top, shown) for field, name in names.items()]
        ticks = [shown(top), shown(top / 2), "0"]
        return Chart(title, lines, ticks, f"{span // _MINUTE_MS} min ago", unsampled)

    rates = {"sent": "sent", "completed": "completed", "dead_lettered": "dead"}
    return [
        chart("Depth", {"depth": "messages"}, formats.compact, _round_count),
        chart("Messages a second", rates, formats.compact, _round_count),
        chart("Oldest message", {"age": "old"}, formats.age, _round_age),
    ]


def sparkline(samples: Sequence[Sample]) -> Line:
    recent = list(samples)[-_SPARK_SAMPLES:]
    span = recent[-1].time - recent[0].time if recent else 0
    top = max((sample.depth for sample in recent), default=0) * 1.1
    return _line(recent, "depth", "depth", span or 1, top or 1, formats.compact)


def _line(
    samples: Sequence[Sample],
    field: str,
    name: str,
    span: int,
    top: float,
    shown: Callable[[float], str],
) -> Line:
    if not samples:
        return Line(name, field, "", "", "")
    end = samples[-1].time
    places = [
        (round(1000 - (end - sample.time) * 1000 / span), 100 - getattr(sample, field) * 100 / top)
        for sample in samples
    ]
    points = " ".join(f"{x},{y:.1f}" for x, y in places)
    area = f"{places[0][0]},100 {points} 1000,100"
    return Line(name, field, shown(getattr(samples[-1], field)), points, area)


def _round_count(value: float) -> float:
    """The top of an axis whose half is a round number too."""
    power = 10.0 ** math.floor(math.log10(max(value, 2)))
    return next(step * power for step in (2, 4, 6, 8, 10, 20) if step * power >= value)


def _round_age(seconds: float) -> float:
    return next((age for age in _AGES if age >= seconds), 0) or (
        _round_count(seconds / 86400) * 86400
    )
