"""The names that SQS allows a new queue, and the URLs and ARNs that carry a name."""

import functools
import re
from urllib.parse import quote, unquote

from queue_runtime._protocols.sqs.names import MAX_QUEUE_NAME_LENGTH, QUEUE_NAME
from queue_runtime_broker.engine.names import without_suffix
from queue_runtime_broker.frontends.aws.errors import invalid_parameter
from queue_runtime_broker.frontends.sqs import errors

_LONGEST_URL = 2_048
_QUEUE_PATH = re.compile(r"/([0-9]+|queue)/[^/]+/?")
_ARN = re.compile(r"arn:[a-z-]+:sqs:[A-Za-z0-9_-]*:[0-9]*:([^:]+)")


def check_new(name: str, fifo: bool) -> None:
    stem = without_suffix(name) if fifo else name
    if len(name) <= MAX_QUEUE_NAME_LENGTH and QUEUE_NAME.fullmatch(stem) and fifo == (stem != name):
        return
    if fifo:
        raise invalid_parameter(
            "The name of a FIFO queue can only include alphanumeric characters, hyphens, or "
            "underscores, must end with .fifo suffix and be 1 to 80 in length."
        )
    raise invalid_parameter(
        "Can only include alphanumeric characters, hyphens, or underscores. 1 to 80 in length"
    )


def url(base: str, account_id: str, name: str) -> str:
    return f"{base}/{account_id}/{quote(name, safe='')}"


def is_queue_path(path: str) -> bool:
    """Whether the path can only be a queue's. Any other may be the path of an endpoint."""
    return _QUEUE_PATH.fullmatch(path) is not None


def in_url(url: str) -> str:
    """Only the last segment counts, so URLs written for AWS or another host keep working."""
    if len(url) > _LONGEST_URL:
        raise errors.no_such_queue()
    return _last_segment(url)


@functools.lru_cache(maxsize=1_024)
def _last_segment(url: str) -> str:
    return unquote(url.rstrip("/").rpartition("/")[2])


def in_arn(arn: str) -> str | None:
    found = _ARN.fullmatch(arn)
    return found[1] if found else None
