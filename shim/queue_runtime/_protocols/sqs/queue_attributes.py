"""Converts between `SqsAttributes` or `SnsAttributes` and the strings that AWS has."""

import json
from collections.abc import Mapping

import msgspec

from queue_runtime._model.queue_details import SnsAttributes, SqsAttributes

_FIFO_ONLY = ("ContentBasedDeduplication", "DeduplicationScope", "FifoThroughputLimit")


def from_text(attributes: Mapping[str, str]) -> SqsAttributes:
    known: dict[str, object] = {
        name: attributes[name]
        for name in SqsAttributes.__struct_encode_fields__
        if attributes.get(name) and name != "VisibilityTimeout"
    }
    if attributes.get("VisibilityTimeout") == "0":
        known["VisibilityTimeout"] = 0
    return msgspec.convert(known, SqsAttributes, strict=False)


def to_text(attributes: SqsAttributes, fifo: bool) -> dict[str, str]:
    """Those that differ from SQS's defaults."""
    return as_text({k: v for k, v in attributes.given().items() if fifo or k not in _FIFO_ONLY})


def as_text(given: Mapping[str, object]) -> dict[str, str]:
    return {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in given.items()}


def of_topic(attributes: Mapping[str, str]) -> SnsAttributes:
    known: dict[str, object] = {
        name: attributes[name]
        for name in SnsAttributes.__struct_encode_fields__
        if attributes.get(name)
    }
    known |= {name: name in known for name in ("DeliveryPolicy", "ArchivePolicy")}
    statements = json.loads(attributes.get("Policy") or "{}").get("Statement", [])
    known["Policy"] = not isinstance(statements, list) or any(
        "__default_statement_ID" not in str(each) for each in statements
    )
    return msgspec.convert(known, SnsAttributes, strict=False)
