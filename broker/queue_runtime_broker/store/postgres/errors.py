"""PostgreSQL's failures as the product's."""

import ssl

import asyncpg

from queue_runtime.errors import (
    ConnectionFailed,
    DataDamaged,
    InvalidArgument,
    OutcomeUnknown,
    QueueError,
    StorageError,
    Throttled,
)
from queue_runtime_broker.store import common
from queue_runtime_broker.store.common import NotReady
from queue_runtime_broker.store.sql import versions

FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
NOT_OFFERED = (
    asyncpg.FeatureNotSupportedError,
    asyncpg.InsufficientPrivilegeError,
    asyncpg.ObjectNotInPrerequisiteStateError,
    asyncpg.UndefinedFunctionError,
)


class NotReadCommitted(StorageError):
    """The session's default isolation level is stricter. Nothing was written."""


class NameRace(StorageError):
    """Another transaction took a queue's name after this one had found it free."""


class Warnings:
    """Listens to one connection's warnings."""

    wait_cancelled = False
    """A commit stopped waiting for the synchronous replica. The server still reports success."""

    def hear(self, _connection: object, warning: object) -> None:
        # The text depends on the server's language, and the code is that of any warning.
        if getattr(warning, "server_source_function", None) == "SyncRepWaitForLSN":
            self.wait_cancelled = True


def not_replicated(label: str, *, committing: bool) -> QueueError:
    kind = OutcomeUnknown if committing else ConnectionFailed
    return kind(f"the wait for the synchronous replica of {label} was cancelled")


def translated(error: BaseException, label: str, *, committing: bool = False) -> QueueError:
    state = getattr(error, "sqlstate", None) or "08"
    severity = getattr(error, "severity_en", None) or getattr(error, "severity", None)
    reason = _reason(error)
    if state == "22000" and severity is None:
        return InvalidArgument("a value is out of range for the database")
    # Only a plain ERROR from the server itself proves that the transaction was undone.
    if state.startswith(("08", "57P")) or severity in ("FATAL", "PANIC"):
        kind = OutcomeUnknown if committing else ConnectionFailed
        return kind(f"lost the connection to {label}: {reason}")
    match state:
        case "QR001":
            return versions.wrong_format_level(int(getattr(error, "detail", 0)))
        case "QR002":
            return NotReadCommitted(f"{label} would not use READ COMMITTED")
        case "55P03":
            return common.lock_not_granted()
        case "53100":
            return Throttled(f"the disk of {label} is full; nothing was written")
        case "25006":
            return read_only(label)
        case "23505" if getattr(error, "table_name", None) == "qrt_queues":
            return NameRace(reason)
        case "26000" | "42P05":
            return StorageError(f"{label} seems to be a pooler: add pgbouncer=true to the URL")
        case "XX001" | "XX002":
            return DataDamaged(f"{label} reports damage: {reason}")
    if state.startswith(("40", "53", "57")):
        return Throttled(f"{label} did nothing: {reason}")
    if state.startswith("58"):
        return ConnectionFailed(f"{label} cannot use its disk: {reason}")
    return StorageError(f"{label} refused: {reason}")


def from_connecting(error: BaseException, label: str, *, several_hosts: bool = False) -> QueueError:
    state = getattr(error, "sqlstate", None) or ""
    reason = _reason(error)
    if isinstance(error, ValueError) and not isinstance(error, OSError):
        return InvalidArgument(f"cannot use the settings for {label}: {reason}")
    if state.startswith(("28", "3D", "42", "22")):
        return StorageError(f"{label} refused the connection: {reason}")
    if "unsupported startup parameter" in reason:
        return InvalidArgument(f"the pooler in front of {label} refused a setting: {reason}")
    if isinstance(error, ssl.SSLCertVerificationError):
        return ConnectionFailed(
            f"cannot verify the certificate of {label} ({error.verify_message}): "
            "check the host's name, or name its authority's file by sslrootcert"
        )
    if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
        return NotReady(f"cannot reach a primary of {label}: only a standby answers")
    # Another host may be a standby that is about to be promoted.
    if several_hosts:
        return NotReady(f"cannot reach a primary of {label}: {reason}")
    if state.startswith(("53", "55", "57")):
        return NotReady(f"{label} accepts no connection yet: {reason}")
    return ConnectionFailed(f"cannot reach {label}: {reason}")


def read_only(label: str) -> NotReady:
    """Hosts make a database read-only during a switchover, or while its disk is nearly full."""
    return NotReady(f"{label} is read-only: the broker needs a database it can write to")


def standby(label: str) -> NotReady:
    return NotReady(f"{label} is a standby: the broker needs it promoted, or the primary's URL")


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    # Later lines may quote a row's values.
    return str(error).partition("\n")[0] or type(error).__name__
