"""The queue names and ids that SQS accepts."""

import hashlib
import re

FIFO_SUFFIX = ".fifo"
MAX_QUEUE_NAME_LENGTH = 80

QUEUE_NAME = re.compile(r"[A-Za-z0-9_-]+")
"""A queue's name, without the suffix of a FIFO queue."""

FIFO_ID = re.compile(r"[!-~]{1,128}")
"""A group id, a deduplication id or a receive attempt id."""


def fifo_name(name: str) -> str:
    return name.removesuffix(FIFO_SUFFIX) + FIFO_SUFFIX


def digest(*parts: object) -> str:
    """A stable id that SQS accepts, whatever the parts hold."""
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


def group_id_of(session_id: str) -> str:
    """The session id itself if SQS accepts it as a group id, and otherwise its digest."""
    return session_id if FIFO_ID.fullmatch(session_id) else digest("session", session_id)
