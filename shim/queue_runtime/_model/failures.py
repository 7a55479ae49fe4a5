"""Why a delivery failed, as an abandon carries it and a dead letter shows it.

The settlement's `reason` is the type of the exception, if there was one, and its `description` is
the text. They travel apart so that encryption can leave the text out.
"""

import re

from queue_runtime._model import validation
from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._model.limits import MAX_REASON_LENGTH
from queue_runtime._model.validation import Duration
from queue_runtime.errors import InvalidArgument

MAX_FAILURE_LENGTH = 1_024


def storable(value: object, longest: int = MAX_REASON_LENGTH) -> str:
    """Such text often quotes the bad message, and must not stop it from being settled."""
    text = str(value)[:longest].encode(errors="backslashreplace").decode()
    return text.replace("\0", "\\x00")[:longest]


def abandoning(delay: Duration, reason: str | BaseException | None) -> Settlement:
    seconds = validation.seconds("delay", delay)
    if reason is None:
        return Settlement(Action.ABANDON, seconds)
    if not isinstance(reason, str | BaseException):
        raise InvalidArgument(
            f"reason must be a string or an exception, not {type(reason).__name__}"
        )
    # A group's own text only counts its members.
    while isinstance(reason, BaseExceptionGroup):
        reason = reason.exceptions[0]
    kind = None if isinstance(reason, str) else storable(type(reason).__name__)
    try:
        text = storable(reason, MAX_FAILURE_LENGTH)
    except Exception:  # An exception's `__str__` is the application's code.
        text = ""
    return Settlement(Action.ABANDON, seconds, kind, text or None)


def failure_of(abandon: Settlement) -> str:
    """Empty if the abandon gave no reason."""
    return ": ".join(filter(None, (abandon.reason, abandon.description)))[:MAX_FAILURE_LENGTH]


def out_of_deliveries(deliveries: int, failure: str) -> str:
    """The description of a message that has used up its deliveries."""
    count = f"Not completed in {deliveries} deliveries."
    return f"{count} Last failure: {failure}" if failure else count


def deliveries_in(description: object) -> int | None:
    """The count in a description that `out_of_deliveries` made with a failure."""
    found = re.match(r"Not completed in ([0-9]{1,10}) deliveries\. Last failure", str(description))
    return int(found[1]) if found else None
