"""Prometheus's text format.

prometheus_client makes several objects for each sample and escapes its labels each time. With the
250,000 samples of 10,000 queues, that costs ten times what joining the lines here does.
"""

import asyncio
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple

from prometheus_client.utils import floatToGoString

from queue_runtime_broker.engine.names import is_topic, without_topic_prefix

_GZIP_WBITS = 31
# The lines are so alike that the fastest level does nearly as well as the best.
_GZIP_LEVEL = 1

_number = lru_cache(maxsize=4_096)(floatToGoString)


class Family(NamedTuple):
    name: str
    kind: Literal["gauge", "counter", "histogram"]
    help: str


def label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'{name}="{escaped}"'


def entity_label(name: str) -> str:
    """A topic is counted as a queue is, and is shown with the label `topic` in place of `queue`."""
    return label("topic", without_topic_prefix(name)) if is_topic(name) else label("queue", name)


class Page:
    """A scrape's text. A family may be added in parts, and its lines end up together.

    Labels are given as text, joined by commas and in order of their names.
    """

    def __init__(self) -> None:
        self._pieces: dict[Family, list[bytes]] = {}

    def add_one(self, family: Family, value: float) -> None:
        self._append(family, [f"{family.name} {_number(value)}\n"])

    def add(self, family: Family, samples: Iterable[tuple[str, float | None]]) -> None:
        """A sample whose value is None is left out."""
        name = family.name
        lines = [f"{name}{{{labels}}} {_number(v)}\n" for labels, v in samples if v is not None]
        self._append(family, lines)

    def add_histograms(
        self, family: Family, bounds: Sequence[float], series: Iterable[tuple[str, list[float]]]
    ) -> None:
        """Each series has the count in each bucket, then the count above them, then the sum."""
        name, lines = family.name, []
        buckets = [f'{name}_bucket{{le="{le}",' for le in (*map(_number, bounds), "+Inf")]
        for labels, (*counts, total) in series:
            if (totals := list(accumulate(counts)))[-1]:
                lines += [
                    f"{bucket}{labels}}} {_number(count)}\n"
                    for bucket, count in zip(buckets, totals, strict=True)
                ]
                lines.append(f"{name}_count{{{labels}}} {_number(totals[-1])}\n")
                lines.append(f"{name}_sum{{{labels}}} {_number(total)}\n")
        self._append(family, lines)

    def _append(self, family: Family, lines: list[str]) -> None:
        if lines:
            if family not in self._pieces:
                head = f"# HELP {family.name} {family.help}\n# TYPE {family.name} {family.kind}\n"
                self._pieces[family] = [head.encode()]
            self._pieces[family].append("".join(lines).encode())

    def plain(self) -> list[bytes]:
        return [piece for pieces in self._pieces.values() for piece in pieces]

    async def gzipped(self) -> list[bytes]:
        """zlib releases the interpreter's lock, so a thread does this beside the event loop."""

        def compress() -> list[bytes]:
            gzip = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_WBITS)
            parts = [gzip.compress(b"".join(pieces)) for pieces in self._pieces.values()]
            return [b"".join([*parts, gzip.flush()])]

        return await asyncio.to_thread(compress)
