"""Converts between `SqsAttributes` and the strings that SQS has."""

from collections.abc import Mapping

import msgspec

from queue_runtime._model.queue_details import SqsAttributes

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
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in attributes.given().items()
        if fifo or name not in _FIFO_ONLY
    }
