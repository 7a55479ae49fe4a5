"""Message attributes: AWS's rules for them, their digest and their selection."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from queue_runtime._protocols.sqs import text
from queue_runtime._protocols.sqs.limits import MAX_ATTRIBUTES
from queue_runtime_broker.engine.aws.sqs_messages import (
    AttributeValue,
    MessageAttributes,
    value_bytes,
)
from queue_runtime_broker.frontends.aws.errors import AwsError, echo, invalid_parameter
from queue_runtime_broker.frontends.sqs import errors

TRACE_HEADER = "AWSTraceHeader"

_MAX_NAME_LENGTH = 256
_MAX_TRACE_HEADER_LENGTH = 4_096
_NAME = re.compile(r"(?!(?i:aws|amazon)\.)[\w-]+(\.[\w-]+)*")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,9})?")
_NUMBER_DIGITS = 38
_SMALLEST, _LARGEST = Decimal("1e-128"), Decimal("1e126")
_EVERYTHING = frozenset({"All", "*", ".*"})


def md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def digest(attributes: MessageAttributes) -> str:
    parts = []
    for name in sorted(attributes):
        attribute = attributes[name]
        transport = b"\1" if attribute.binary_value is None else b"\2"
        parts += [_sized(name.encode()), _sized(attribute.data_type.encode()), transport]
        parts.append(_sized(value_bytes(attribute)))
    return md5(b"".join(parts))


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def selected(attributes: MessageAttributes, patterns: Sequence[str]) -> MessageAttributes:
    if not _EVERYTHING.isdisjoint(patterns):
        return attributes
    prefixes = tuple(pattern[:-2] for pattern in patterns if pattern.endswith(".*"))
    return {
        name: attribute
        for name, attribute in attributes.items()
        if name in patterns or name.startswith(prefixes)
    }


def as_stored(attributes: MessageAttributes) -> MessageAttributes:
    """Checked attributes, changed in place to what a receiver gets."""
    for attribute in attributes.values():
        # Some SDKs send the unimplemented list fields, empty.
        attribute.string_list_values = attribute.binary_list_values = None
        if attribute.string_value and attribute.data_type.startswith("Number"):
            attribute.string_value = _without_outer_zeros(attribute.string_value)
    return attributes


def spellings(attributes: MessageAttributes) -> dict[str, str] | None:
    """The numbers that `as_stored` would change."""
    return {
        name: number
        for name, attribute in attributes.items()
        if attribute.data_type.startswith("Number")
        and (number := attribute.string_value)
        and number != _without_outer_zeros(number)
    } or None


def _without_outer_zeros(number: str) -> str:
    """`007.50` becomes `7.5`. The sign and any exponent stay as they were written."""
    unsigned = number.lstrip("+-")
    digits = unsigned.lower().partition("e")[0]
    whole, _, fraction = digits.partition(".")
    trimmed = f"{whole.lstrip('0') or '0'}.{fraction.rstrip('0')}".rstrip(".")
    return number.removesuffix(unsigned) + trimmed + unsigned[len(digits) :]


def _is_name(name: str) -> bool:
    return len(name) <= _MAX_NAME_LENGTH and _NAME.fullmatch(name) is not None


def is_number(spelled: str) -> bool:
    if not _NUMBER.fullmatch(spelled):
        return False
    size = Decimal(spelled).copy_abs()
    digits = bytes(size.as_tuple().digits).strip(b"\0")
    return not size or (len(digits) <= _NUMBER_DIGITS and _SMALLEST <= size <= _LARGEST)


def check(attributes: MessageAttributes) -> None:
    if len(attributes) > MAX_ATTRIBUTES:
        raise invalid_parameter(
            f"Number of message attributes [{len(attributes)}] exceeds "
            f"the allowed maximum [{MAX_ATTRIBUTES}]."
        )
    for name, attribute in attributes.items():
        if not _is_name(name):
            raise invalid_parameter(
                f"The message attribute name '{echo(name)}' is invalid. A name has 1 to "
                f"{_MAX_NAME_LENGTH} letters, digits, underscores, hyphens and single inner "
                "periods, and does not start with 'AWS.' or 'Amazon.'."
            )
        _check_value(name, attribute)


def trace_header(system_attributes: MessageAttributes) -> str | None:
    """The one system attribute that a sender may set, checked."""
    for name, attribute in system_attributes.items():
        if name != TRACE_HEADER:
            raise invalid_parameter(f"Message system attribute name '{echo(name)}' is invalid.")
        _check_value(name, attribute)
        value = attribute.string_value or ""
        if attribute.data_type != "String" or len(value) > _MAX_TRACE_HEADER_LENGTH:
            raise invalid_parameter(
                f"Message system attribute '{name}' must be a String "
                f"of at most {_MAX_TRACE_HEADER_LENGTH} characters."
            )
    header = system_attributes.get(TRACE_HEADER)
    return header.string_value if header else None


def trace_header_of(headers: Mapping[str, str]) -> str | None:
    """The request's own trace header. Proxies and agents add it, so a bad one fails no send."""
    value = headers.get("X-Amzn-Trace-Id")
    if value and len(value) <= _MAX_TRACE_HEADER_LENGTH and text.is_legal(value):
        return value
    return None


def _check_value(name: str, attribute: AttributeValue) -> None:
    def refusal(problem: str) -> AwsError:
        return invalid_parameter(f"The message attribute '{name}' {problem}.")

    kind = attribute.data_type.partition(".")[0]
    if attribute.string_list_values or attribute.binary_list_values:
        message = "Message attribute list values in SendMessage operation are not supported."
        raise errors.legacy("UnsupportedOperation", message)
    if not attribute.data_type:
        raise refusal("must contain a non-empty message attribute type")
    if kind not in ("String", "Number", "Binary"):
        raise refusal(
            "has an invalid message attribute type, "
            "the set of supported type prefixes is Binary, Number, and String"
        )
    if len(attribute.data_type) > _MAX_NAME_LENGTH or not text.is_legal(attribute.data_type):
        raise refusal(f"must have a type of at most {_MAX_NAME_LENGTH} valid characters")
    if not (attribute.binary_value if kind == "Binary" else attribute.string_value):
        raise refusal(f"must contain a non-empty message attribute value of type '{kind}'")
    if attribute.binary_value is not None and attribute.string_value is not None:
        raise refusal("must have a single value, not both a string and a binary one")
    if not text.is_legal(attribute.string_value or ""):
        raise refusal(f"has invalid characters. Valid unicode characters are {text.ALLOWED}")
    if kind == "Number" and not is_number(attribute.string_value or ""):
        raise refusal(f"must be a number of at most {_NUMBER_DIGITS} digits, from 1e-128 to 1e126")
