"""What the three batch actions have in common."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from queue_runtime._protocols.sqs.limits import BATCH_ENTRIES
from queue_runtime_broker.frontends.aws.errors import AwsError
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.sqs import errors
from queue_runtime_broker.frontends.sqs.shapes import Entry

ENTRY_ID = re.compile(r"[A-Za-z0-9_-]{1,80}")

E = TypeVar("E", bound=Entry)


def checked(action: str, entries: list[E] | None) -> list[E]:
    if not entries:
        message = f"There should be at least one {action}RequestEntry in the request."
        raise errors.legacy("EmptyBatchRequest", message)
    if len(entries) > BATCH_ENTRIES:
        raise errors.legacy(
            "TooManyEntriesInBatchRequest",
            f"Maximum number of entries per request are {BATCH_ENTRIES}. "
            f"You have sent {len(entries)}.",
        )
    seen = set()
    for entry in entries:
        if not ENTRY_ID.fullmatch(entry.id):
            raise errors.legacy(
                "InvalidBatchEntryId",
                "A batch entry id can only contain alphanumeric characters, hyphens and "
                "underscores. It can be at most 80 letters long.",
            )
        if entry.id in seen:
            raise errors.legacy("BatchEntryIdsNotDistinct", f"Id {entry.id} repeated.")
        seen.add(entry.id)
    return entries


def reply(entries: Sequence[Entry], outcomes: Iterable[Reply | AwsError | None]) -> Reply:
    successful, failed = [], []
    for entry, outcome in zip(entries, outcomes, strict=True):
        if isinstance(outcome, AwsError):
            details = {"Code": outcome.code, "Message": outcome.message}
            failed.append({"Id": entry.id, "SenderFault": outcome.fault == "Sender", **details})
        else:
            successful.append({"Id": entry.id, **(outcome or {})})
    return {"Successful": successful, "Failed": failed}
