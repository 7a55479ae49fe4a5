"""How a front end plugs into the server, and what it is given."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec import Struct

from queue_runtime._model.clock import Clock
from queue_runtime_broker.frontends.common.access import Access, Key

# Reading the configuration imports this module, and should not have to load these.
if TYPE_CHECKING:
    from aiohttp import web

    from queue_runtime_broker.engine.engine import Engine
    from queue_runtime_broker.frontends.common.declarations import Declaration


@dataclass(frozen=True, slots=True)
class Endpoint:
    """How a client reaches the server. The one port answers both with TLS and without."""

    host: str
    port: int
    tls: bool = False
    """Clients are meant to use TLS."""
    key: Key | None = None
    """The key to show; None on a server without keys."""
    ca_file: Path | None = None
    """The certificate that clients must trust, if the server made its own."""

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}"


@dataclass(slots=True)
class Context:
    """What every front end shares."""

    engine: Engine
    access: Access
    clock: Clock
    """Governs locks and schedules. Check the age of a signature against the real time."""
    endpoint: Endpoint
    public_url: str | None = None
    """The configured address by which clients know the server, with no trailing slash."""
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when shutdown begins."""
    declarations: Sequence[Declaration] = ()
    console_prefix: str = ""
    """The path under which a reverse proxy serves the console, with no trailing slash."""

    def base_url(self, request: web.BaseRequest) -> str:
        """What URLs in a reply start with: the public address, or else the one that was called."""
        if self.public_url is not None:
            return self.public_url
        return f"{request.scheme}://{request.headers.get('Host') or self.endpoint.authority}"


class Frontend:
    """One protocol. Override what applies."""

    async def start(self) -> None:
        """Runs before the port answers, after the queues in `[queues]` have been created."""

    def claims(self, request: web.BaseRequest) -> bool:
        """Whether this HTTP request is ours, judged cheaply from its method, path and headers."""
        return False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer a claimed request. It is cancelled if the client hangs up."""
        raise NotImplementedError

    def amqp_protocol(self) -> asyncio.Protocol | None:
        """A protocol for one new connection that began with `AMQP`, if we speak that.

        It gets `connection_made` and then every byte from the first on, with TLS removed.
        """
        return None

    def end_withdrawn(self) -> None:
        """The keys were reloaded: end the connections that rely on one that is `withdrawn`."""

    async def drain(self) -> None:
        """Shutdown has begun: end long polls now, and let commits under way be answered."""

    async def close(self) -> None:
        """Runs once requests have ended, or their time is up, and before the engine closes."""


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of a table in the configuration file. Give every field a default.

    The field `region` of the section `sqs` is also set by `QUEUE_RUNTIME_SQS_REGION`. Bound
    values with `Annotated[int, msgspec.Meta(ge=…)]`, or raise `ValueError` in `__post_init__`.
    """


SectionT = TypeVar("SectionT", bound=Section)


@dataclass(frozen=True, slots=True)
class Plugin(Generic[SectionT]):
    """A front end as the server's `plugins.py` lists it."""

    name: str
    """Also the name of its table in the configuration file."""
    section: type[SectionT]
    create: Callable[[Context, SectionT], Frontend]
    environment: Callable[[Endpoint, SectionT], Mapping[str, str]] | None = None
    """The variables that `qrt env` prints for this protocol's SDKs."""
    from_json: Callable[[Any], dict[str, Any]] | None = None
    """Turn a parsed `--config FILE.json` into what the TOML file would have held."""
