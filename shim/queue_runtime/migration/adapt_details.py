"""What a target keeps of a queue's further settings, and of its links to other queues."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.queue_details import OWN_METADATA_PREFIX, OWN_TAG_PREFIX, QueueDetails
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX
from queue_runtime._providers.migration import MigrationTraits
from queue_runtime.migration.results import Finding

LINKS = ("dead_letter_queue", "forward_to")
"""The details that name another queue."""

# These tune one service, and change nothing that a program receives.
_TUNING = {
    "DeduplicationScope",
    "FifoThroughputLimit",
    "FifoThroughputScope",
    "KmsDataKeyReusePeriodSeconds",
    "SqsManagedSseEnabled",
    "enable_batched_operations",
    "enable_express",
    "enable_partitioning",
    "max_size_in_megabytes",
}
_LONGEST_VALUE_SHOWN = 60
_PLAIN_LOSSES = {
    "ttl": "time to live",
    "dead_letter_on_expiry": "time to live",
    "max_delivery_count": "settings",
}


def same_queue(one: str, other: str) -> bool:
    """Service Bus gives a link's name in lower case, and SQS with its suffix."""
    return one.lower().removesuffix(FIFO_SUFFIX) == other.lower().removesuffix(FIFO_SUFFIX)


def settings_in(details: QueueDetails) -> dict[str, Any]:
    """By the names that their cloud gives them, without those that this library keeps there."""
    found = details.given()
    tags = found.pop("tags", {})
    found |= found.pop("sqs", {}) | found.pop("servicebus", {})
    sns = found.pop("sns", {})
    found |= sns.get("attributes", {})
    if details.sns.plain and details.sns.fifo:
        found["FifoTopic"] = True
    found |= {f"tag {key!r}": tags[key] for key in tags if not key.startswith(OWN_TAG_PREFIX)}
    found.pop("MessageRetentionPeriod", None)  # The definition has it as `ttl`.
    if found.get("user_metadata", "").startswith(OWN_METADATA_PREFIX):
        del found["user_metadata"]
    return found


def changed_details(
    source: QueueDetails, chosen: QueueDetails, renamed: Mapping[str, str], way_out: str
) -> Iterator[Finding]:
    """`renamed` has the target's name for the queue of each link, if it has such a queue."""
    before, after = settings_in(source), settings_in(chosen)
    for name in {**before, **after}:
        was, now = before.get(name), after.get(name)
        if was == now if name not in renamed else same_queue(renamed[name], now or ""):
            continue
        topic = "forwarding" if name in LINKS else "tags" if name.startswith("tag ") else "settings"
        is_absent = name in LINKS and was is not None and name not in renamed
        yield Finding(
            "note" if name in _TUNING or (was is None and name != "forward_to") else "loss",
            topic,
            f"{name} is {_shown(was)} at the source and {_shown(now)} at the target",
            "move that queue too, or create it first" if is_absent else way_out,
        )


def _shown(value: object) -> str:
    if value is None:
        return "not set"
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= _LONGEST_VALUE_SHOWN else "set"


def unseen_settings(
    chosen: QueueDefinition,
    details: QueueDetails,
    at_source: QueueDefinition,
    target: MigrationTraits,
) -> Iterator[Finding]:
    """Settings that the source applied to every program, and the target only to this library."""
    plain = target.read_back_definition(chosen, details)
    for name in [field.name for field in fields(chosen)[1:]]:
        wanted, seen = getattr(chosen, name), getattr(plain, name)
        if seen in (wanted, getattr(at_source, name)):
            continue
        if name == "dead_letter_on_expiry" and chosen.ttl is None:
            continue
        yield Finding(
            "loss" if name in _PLAIN_LOSSES else "note",
            _PLAIN_LOSSES.get(name, "settings"),
            f"only this library applies {name}={_shown(wanted)}; "
            f"for {target.sdk} it is {_shown(seen)}",
            "let the programs use this library, or move to the broker",
        )
