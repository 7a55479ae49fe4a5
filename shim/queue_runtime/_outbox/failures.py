"""Turns the refusals of `qrt_send` into the product's errors.

Every other error stays the driver's own, because the application's code for deadlocks,
serialization failures and lost connections must still see it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from queue_runtime._outbox.outgoing import Outgoing
from queue_runtime._support.postgres.schemas import quoted
from queue_runtime.errors import (
    InvalidArgument,
    MessageTooLarge,
    QueueDisabled,
    QueueError,
    QueueNotFound,
    Unauthorized,
    Unsupported,
)

_REFUSAL = "qrt_send: "
# SQLite has one code for every refusal, so they are told apart by their text on both databases.
_KINDS: dict[str, type[QueueError]] = {
    "there is no ": QueueNotFound,
    "sending to ": QueueDisabled,
    "the message is ": MessageTooLarge,
}
_NO_FUNCTION, _NO_SCHEMA, _NO_PRIVILEGE = "42883", "3F000", "42501"


@contextmanager
def translated_errors(outgoing: Outgoing) -> Iterator[None]:
    try:
        yield
    except QueueError:
        raise
    except Exception as error:
        if (ours := _translated(error, outgoing)) is None:
            raise
        # SQLAlchemy's error quotes the parameters, and so the body.
        raise ours from None


def _translated(error: BaseException, outgoing: Outgoing) -> QueueError | None:
    # SQLAlchemy and Django raise their errors from the driver's.
    while error.__cause__ is not None:
        error = error.__cause__
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    text = getattr(getattr(error, "diag", None), "message_primary", None) or str(error)
    if text.startswith(_REFUSAL):
        reason = text.removeprefix(_REFUSAL)
        kind = next((k for start, k in _KINDS.items() if reason.startswith(start)), InvalidArgument)
        return kind(f"cannot send to {outgoing.queue!r}: {reason}")
    schema = outgoing.schema
    if "qrt_send" not in text and not (schema and schema in text):
        return None
    if code in (_NO_FUNCTION, _NO_SCHEMA) or text.startswith("no such table"):
        where = f"the schema {schema!r}" if schema else "this connection's database"
        return Unsupported(
            f"qrt_send was not found in {where}: run `qrt db upgrade --url URL`, which sets it up "
            "or raises it to format level 2. If the broker's tables are in another schema, or one "
            "that this role may not use, name it with schema="
        )
    if code == _NO_PRIVILEGE:
        usage = f"GRANT USAGE ON SCHEMA {quoted(schema)} TO your_role; " if schema else ""
        function = f"{quoted(schema)}.qrt_send" if schema else "qrt_send"
        return Unauthorized(
            f"{text}: as the owner of the broker's tables, run "
            f"`{usage}GRANT EXECUTE ON FUNCTION {function} TO your_role`"
        )
    return None
