"""A receiver's outcome as the broker's command."""

from collections.abc import Mapping, Sequence
from typing import Any

from queue_runtime._model.arguments import Action
from queue_runtime._model.limits import MAX_REASON_LENGTH
from queue_runtime._protocols.amqp.values import id_text, split_properties
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import Settle
from queue_runtime_broker.engine.content import encode_amendment
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.servicebus.messages import DESCRIPTION, REASON

_STATUSES = {
    "completed": Action.COMPLETE,
    "abandoned": Action.ABANDON,
    "defered": Action.DEFER,  # Azure spells it this way.
    "suspended": Action.DEAD_LETTER,
    "unlocked": Action.RELEASE,
}


def from_outcome(token: bytes, outcome: Any) -> tuple[Settle, p.Outcome]:
    """The command, and the outcome that confirms it: the same kind, and with no error in it."""
    match outcome:
        case p.Accepted():
            return Settle([token], Action.COMPLETE), outcome
        case p.Released():
            return Settle([token], Action.RELEASE), outcome
        case p.Modified(failed, undeliverable, changes):
            action = Action.DEFER if undeliverable else Action.ABANDON
            return _settle([token], action, changes or {}), p.Modified(failed, undeliverable)
        case p.Rejected(error):
            return _settle([token], Action.DEAD_LETTER, _explanation(error)), p.Rejected()
    raise InvalidArgument("the disposition holds no outcome that settles a message")


def _explanation(error: p.Error | None) -> Mapping[Any, Any]:
    if error is None:
        return {}
    if error.condition == "com.microsoft:dead-letter":
        return error.info or {}
    return {REASON: error.condition, DESCRIPTION: error.description, **(error.info or {})}


def from_status(
    tokens: Sequence[bytes], status: str, changes: Mapping[Any, Any], reason: Any, description: Any
) -> Settle:
    if status not in _STATUSES:
        raise InvalidArgument(f"{status!r} is not a disposition-status")
    explained = {REASON: reason, DESCRIPTION: description}
    given = {name: text for name, text in explained.items() if text}
    return _settle(tokens, _STATUSES[status], {**changes, **given})


def _settle(tokens: Sequence[bytes], action: Action, changes: Mapping[Any, Any]) -> Settle:
    properties, _ = split_properties(changes)
    explanation: list[str | None] = [None, None]
    if action is Action.DEAD_LETTER:
        # Stack traces end up here. A long one is cut, as refusing it would keep the message alive.
        texts = (id_text(properties.pop(name, None)) for name in (REASON, DESCRIPTION))
        explanation = [text and text[:MAX_REASON_LENGTH] for text in texts]
    if not properties and explanation == [None, None]:
        return Settle(tokens, action)
    return Settle(tokens, action, note=encode_amendment(explanation[0], explanation[1], properties))
