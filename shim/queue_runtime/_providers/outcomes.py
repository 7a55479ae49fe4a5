"""Reporting a batch that partly failed."""

from collections.abc import Sequence
from contextvars import ContextVar

from queue_runtime._model.messages import SendResult
from queue_runtime.errors import BatchFailed, ConnectionFailed, QueueError, Throttled

Outcome = SendResult | QueueError | None

must_be_atomic = ContextVar("must_be_atomic", default=False)
"""True during `send_batch(atomic=True)`, for a provider on which that depends on the queue."""


class BatchInterrupted(BatchFailed, ConnectionFailed):
    """Every failure may pass, so the client repeats the request, and that does only the rest."""


def raise_failures(outcomes: Sequence[Outcome], verb: str) -> None:
    """Raise the one error if it befell every message, and otherwise say what befell each."""
    errors = [outcome for outcome in outcomes if isinstance(outcome, QueueError)]
    if not errors:
        return
    first = errors[0]
    if len(errors) == len(outcomes) and all(type(error) is type(first) for error in errors):
        raise first
    may_pass = all(isinstance(error, ConnectionFailed | Throttled) for error in errors)
    text = f"{len(errors)} of {len(outcomes)} messages were not {verb}; the first: {first}"
    raise (BatchInterrupted if may_pass else BatchFailed)(text, outcomes) from first
