"""Paging. A token holds the last name given, so changes between pages neither skip nor repeat."""

import base64
from collections.abc import Mapping

from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.sns import errors

SIZE = 100


def last_given(token: str) -> str:
    try:
        return base64.b64decode(token, validate=True).decode()
    except ValueError:
        raise errors.invalid("NextToken") from None


def page(field: str, rest: Mapping[str, Reply]) -> Reply:
    """`rest` holds the items after the last one given, in order, by name."""
    names = list(rest)[:SIZE]
    reply: Reply = {field: [rest[name] for name in names]}
    if len(rest) > SIZE:
        reply["NextToken"] = base64.b64encode(names[-1].encode()).decode()
    return reply
