"""Every setting of the server, with its default."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, field, structs

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.limits import MAX_DURATION_SECONDS, MIB
from queue_runtime._model.messages import Message
from queue_runtime._support.paths import absolute_path, sqlite_url
from queue_runtime._support.text_files import encoding_of
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common.access import Access, Key
from queue_runtime_broker.frontends.common.context import Section
from queue_runtime_broker.frontends.common.documents import QueueSettings
from queue_runtime_broker.frontends.console.plugin import ConsoleSection
from queue_runtime_broker.frontends.native.load import NativeSection
from queue_runtime_broker.frontends.servicebus.config import ServiceBusSection
from queue_runtime_broker.frontends.sns.config import SnsSection
from queue_runtime_broker.frontends.sqs.config import SqsSection
from queue_runtime_broker.server.declared_topics import DeclaredTopic, check_topics

DEFAULT_PORT = 9672
MAX_WORKERS = 64

Seconds = Annotated[float, Meta(gt=0, le=MAX_DURATION_SECONDS)]
Count = Annotated[int, Meta(ge=1)]

_HOST_NAME = re.compile(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*")


class TlsSection(Section, frozen=True, kw_only=True):
    cert_file: str | None = None
    key_file: str | None = None
    require: bool = False

    def __post_init__(self) -> None:
        if self.key_file is not None and self.cert_file is None:
            raise ValueError("key_file needs cert_file")


class ConnectionsSection(Section, frozen=True, kw_only=True):
    max_open: Count = 10_000
    handshake_timeout: Seconds = 10
    idle_timeout: Seconds = 120


class HistorySection(Section, frozen=True, kw_only=True):
    """A limit that is None keeps the value stored in the database."""

    max_age: Seconds | None = None
    max_bytes: Count | None = None


class CacheSection(Section, frozen=True, kw_only=True):
    max_bytes: Annotated[int, Meta(ge=0)] = 64 * MIB


class KeySettings(Section, frozen=True, kw_only=True):
    secret: str | None = None
    secret_file: str | None = None
    rights: list[Literal["send", "listen", "manage", "metrics"]] = field(default_factory=list)
    queues: list[str] | None = None

    def __post_init__(self) -> None:
        if (self.secret is None) == (self.secret_file is None):
            raise ValueError("give either secret or secret_file")
        if not self.rights:
            raise ValueError("give rights: a list of send, listen, manage or metrics")

    def __repr__(self) -> str:
        return f"KeySettings(rights={self.rights}, queues={self.queues})"

    def access_key(self, name: str) -> Key:
        secret = self.secret
        if secret is None:
            try:
                data = absolute_path(self.secret_file or "").read_bytes()
                secret = data.decode(encoding_of(data), "replace").strip()
            except OSError as error:
                text = f"keys.{name}: cannot read {self.secret_file}: {error.strerror}"
                raise InvalidArgument(text) from None
        return Key(name, secret, self.rights, self.queues)


class Seed(Section, frozen=True, kw_only=True):
    """A message that a testing server sends at start and after each reset. Others ignore it."""

    queue: str
    body: str
    message_id: str | None = None
    session_id: str | None = None
    correlation_id: str | None = None
    content_type: str | None = None
    subject: str | None = None
    reply_to: str | None = None
    properties: dict[str, Any] = field(default_factory=dict)
    ttl: Seconds | None = None
    delay: Seconds | None = None

    def message(self) -> Message:
        fields = structs.asdict(self)
        del fields["queue"]
        return Message(**fields)


class ServerSettings(Section, frozen=True, kw_only=True):
    """The configuration file. Each front end has a table with the name of its plugin."""

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = DEFAULT_PORT
    extra_ports: list[Annotated[int, Meta(ge=1, le=65_535)]] = field(default_factory=list)
    workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] = 1
    advertise: str | None = None
    database: str | None = None
    durability: Literal["full", "relaxed"] = "full"
    data_dir: Annotated[str, Meta(min_length=1)] = "qrt-data"
    insecure: bool = False
    public_url: str | None = None
    host_names: list[str] = field(default_factory=list)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    shutdown_timeout: Seconds = 8
    tls: TlsSection = field(default_factory=TlsSection)
    connections: ConnectionsSection = field(default_factory=ConnectionsSection)
    history: HistorySection = field(default_factory=HistorySection)
    cache: CacheSection = field(default_factory=CacheSection)
    keys: dict[str, KeySettings] = field(default_factory=dict)
    queues: dict[str, QueueSettings] = field(default_factory=dict)
    topics: dict[str, DeclaredTopic] = field(default_factory=dict)
    seeds: list[Seed] = field(default_factory=list)
    native: NativeSection = field(default_factory=NativeSection)
    servicebus: ServiceBusSection = field(default_factory=ServiceBusSection)
    sqs: SqsSection = field(default_factory=SqsSection)
    sns: SnsSection = field(default_factory=SnsSection)
    console: ConsoleSection = field(default_factory=ConsoleSection)

    def __post_init__(self) -> None:
        for name in [self.host, *self.host_names]:
            if address_of(name) is None and not _HOST_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a host name or an IP address (leave out ports)")
        if self.public_url is not None and not _is_base_url(self.public_url):
            raise ValueError("public_url must have the form http(s)://host[:port]")
        if self.advertise is not None and not _is_node_address(self.advertise):
            raise ValueError(
                "advertise must be the HOST or HOST:PORT at which other nodes reach this one"
            )
        if self.database == "":
            raise ValueError("database is empty")
        check_topics(self.topics)

    @property
    def data_path(self) -> Path:
        return absolute_path(self.data_dir)

    @property
    def database_url(self) -> str:
        return self.database or sqlite_url(self.data_path / "queues.db")

    @property
    def own_names(self) -> list[str]:
        """The configured names and addresses by which clients reach this server."""
        public = [urlsplit(self.public_url).hostname or ""] if self.public_url else []
        address = address_of(self.host)
        bound = [] if address is not None and address.is_unspecified else [self.host]
        return list(dict.fromkeys(name.lower() for name in [*public, *self.host_names, *bound]))

    def advertised(self, port: int) -> tuple[str, int] | None:
        """The host, in brackets if it is an IPv6 address, and the port: by default, this one."""
        if self.advertise is None:
            return None
        host, own_port = _host_and_port(self.advertise)
        return f"[{host}]" if ":" in host else host, own_port or port

    def access(self) -> Access:
        return Access(settings.access_key(name) for name, settings in self.keys.items())

    def definitions(self) -> list[QueueDefinition]:
        found = []
        for name, settings in self.queues.items():
            try:
                found.append(settings.applied_to(QueueDefinition(name)))
            except InvalidArgument as error:
                raise InvalidArgument(f"queues.{name}: {error}") from None
        return found


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_and_port(text: str) -> tuple[str, int | None]:
    if address_of(text) is not None:
        return text, None
    parts = urlsplit(f"//{text}")
    return parts.hostname or "", parts.port


def _is_node_address(text: str) -> bool:
    if address_of(text) is None and ("/" in text or not _is_base_url(f"http://{text}")):
        return False
    address = address_of(_host_and_port(text)[0])
    return address is None or not address.is_unspecified


def _is_base_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        named = parts.port != 0 and bool(address_of(host) or _HOST_NAME.fullmatch(host))
    except ValueError:
        return False
    extras = "@" in parts.netloc or parts.path.strip("/") or parts.query or parts.fragment
    return named and parts.scheme in ("http", "https") and not extras
