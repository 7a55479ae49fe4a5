"""Which processes `--workers N` runs, and the settings that each is given."""

import sys
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common.context import Section
from queue_runtime_broker.server.settings import CacheSection, HistorySection, ServerSettings
from queue_runtime_broker.store.urls import database_kind

S = TypeVar("S", bound=Section)

_LAST_PORT = 65_535


@dataclass(frozen=True, slots=True)
class Role:
    number: int
    """Workers count from 1. SQLite's engine process is 0."""
    owns_queues: bool
    settings: ServerSettings

    @property
    def takes_clients(self) -> bool:
        return self.number > 0

    @property
    def name(self) -> str:
        return str(self.number or "engine")

    def __str__(self) -> str:
        return f"worker {self.number}" if self.number else "the engine process"


def roles_for(settings: ServerSettings) -> list[Role]:
    """The first one sets the database up, and the others start once it has."""
    if sys.platform == "win32":
        raise InvalidArgument("several workers need Linux or macOS; set workers to 1")
    kind, count = database_kind(settings.database_url), settings.workers
    if kind == "memory":
        raise InvalidArgument(
            "workers cannot share memory://; use a sqlite: or postgresql: database, or one worker"
        )
    if settings.advertise is not None:
        _check_node_ports(settings, kind)
    share = replace(
        settings,
        connections=_divided(settings.connections, count, "max_open"),
        cache=_divided(settings.cache, count, "max_bytes"),
        native=_divided(settings.native, count, "max_calls", "max_long_polls", "max_pending_bytes"),
        sqs=_divided(settings.sqs, count, "max_pending_bytes"),
    )
    numbers = range(1, count + 1)
    if kind == "postgresql":
        return [Role(number, True, share) for number in numbers]
    # SQLite has one writer, so several engines would only take turns and halve their batches.
    share = replace(share, cache=CacheSection(max_bytes=0))
    return [Role(0, True, settings), *(Role(number, False, share) for number in numbers)]


def _check_node_ports(settings: ServerSettings, kind: str) -> None:
    if kind == "sqlite":
        raise InvalidArgument("workers on SQLite find each other by themselves: remove advertise")
    _, advertised = settings.advertised(settings.port) or ("", 0)
    if max(settings.port, advertised) + settings.workers > _LAST_PORT:
        raise InvalidArgument(
            f"with advertise, the workers use the {settings.workers} ports after the server's, "
            f"and the last port is {_LAST_PORT}"
        )


def without_set_up(settings: ServerSettings) -> ServerSettings:
    """For every process but the first. A replacement must not undo what has changed since then."""
    return replace(
        settings,
        queues={},
        topics={},
        history=HistorySection(),
        sqs=replace(settings.sqs, queues={}),
        sns=replace(settings.sns, topics={}),
        servicebus=replace(settings.servicebus, queues={}, topics={}),
    )


def _divided(section: S, count: int, *limits: str) -> S:
    return replace(section, **{name: -(-getattr(section, name) // count) for name in limits})
