"""An operation, and how its signature decides what travels on the socket.

A single argument travels as itself, and several travel as an array in the order of the signature.
A value travels as MessagePack encodes it, unless its type is in `_WIRE_FORMS`. A server answers a
code that it does not know with `Unsupported`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from msgspec import defstruct, msgpack
from msgspec.structs import astuple

from queue_runtime._model.arguments import Source
from queue_runtime._model.definitions import QueueDefinition, settings_of
from queue_runtime._model.history import PastQueue
from queue_runtime._model.messages import ReceivedMessage, SendResult
from queue_runtime._model.topics import Rule, Subscription, TopicDefinition
from queue_runtime._protocols.native.calls import Layout
from queue_runtime._protocols.native.records import Payload
from queue_runtime._protocols.native.topics import (
    WireRule,
    WireSubscription,
    topic_document,
    topic_from,
)
from queue_runtime._protocols.native.values import (
    Accepted,
    Batch,
    Delivered,
    Past,
    Value,
    definition_from,
)

Arguments = Sequence[Any]
Method = TypeVar("Method", bound=Callable[..., Any])


class _WireForm(NamedTuple):
    type: Any
    pack: Callable[[Any], Any] = lambda value: value
    unpack: Callable[[Any], Any] = lambda value: value


def _list_of(form: _WireForm) -> _WireForm:
    item, pack, unpack = form
    return _WireForm(
        list[item],  # type: ignore[valid-type]
        lambda values: list(map(pack, values)),
        lambda values: list(map(unpack, values)),
    )


_DEFINITION = _WireForm(dict[str, Any], settings_of, partial(definition_from, ignore_unknown=True))
_TOPIC = _WireForm(dict[str, Any], topic_document, partial(topic_from, ignore_unknown=True))

_WIRE_FORMS: dict[Any, _WireForm] = {
    Sequence[int]: _WireForm(Batch[int], list),
    Sequence[str] | None: _WireForm(
        list[str] | None, lambda ids: ids if ids is None else list(ids)
    ),
    QueueDefinition: _DEFINITION,
    list[QueueDefinition]: _list_of(_DEFINITION),
    list[ReceivedMessage]: _list_of(_WireForm(Delivered, Delivered.of, Delivered.message)),
    list[SendResult]: _list_of(_WireForm(Accepted, Accepted.of, Accepted.result)),
    PastQueue: _WireForm(Past, Past.of, Past.past_queue),
    TopicDefinition: _TOPIC,
    list[TopicDefinition]: _list_of(_TOPIC),
    Sequence[Rule]: _list_of(_WireForm(WireRule, WireRule.of, WireRule.rule)),
    list[Subscription]: _list_of(
        _WireForm(WireSubscription, WireSubscription.of, WireSubscription.subscription)
    ),
}

# A client may skip a setting that it does not know, but a server would fail to apply it.
_ARGUMENT_FORMS = _WIRE_FORMS | {
    QueueDefinition: _DEFINITION._replace(unpack=partial(definition_from, ignore_unknown=False)),
    TopicDefinition: _TOPIC._replace(unpack=partial(topic_from, ignore_unknown=False)),
}


@dataclass(eq=False)
class Operation:
    name: str
    signature: inspect.Signature
    code: int
    label: str
    """Its name in metrics and logs."""
    changes: bool = False
    """Its outcome is unknown if the connection fails during the call."""
    repeatable: bool = True
    """False if a repeat would act on what arrived after the first attempt, or fail for it."""
    feature: str | None = None
    """The capability without which the client refuses the call."""
    extra_seconds: float = 0
    """Added to the timeout of a remote call."""
    layout: type[Layout] | None = None
    """The form of its arguments, if that does not follow from the signature."""

    def __post_init__(self) -> None:
        _, *parameters = self.signature.parameters.values()
        self.parameters: dict[str, Any] = {each.name: each.annotation for each in parameters}
        """The type of each argument, by name."""
        self._wait_index = list(self.parameters).index("wait") if "wait" in self.parameters else -1
        self._forms = [_ARGUMENT_FORMS.get(t) or _WireForm(t) for t in self.parameters.values()]
        self._converted = [
            (index, _ARGUMENT_FORMS[kind])
            for index, kind in enumerate(self.parameters.values())
            if kind in _ARGUMENT_FORMS
        ]
        result = self.signature.return_annotation
        self._result = _WIRE_FORMS.get(result) or _WireForm(result)
        self.pack_result, self.unpack_result = self._result.pack, self._result.unpack

    def queue_of(self, arguments: Arguments) -> str | None:
        """The queue or topic that a call is about, which its first argument names."""
        first = arguments[0] if arguments else None
        if isinstance(first, str):
            return first
        if isinstance(first, Source):
            return first.queue
        return first.name if isinstance(first, QueueDefinition | TopicDefinition) else None

    def wait_of(self, arguments: Arguments) -> float:
        """How long a call may wait for a message or a session."""
        return 0 if self._wait_index < 0 else arguments[self._wait_index]

    def pack_arguments(self, arguments: Arguments) -> object:
        if self.layout is not None:
            return self.layout.of(*arguments)
        values = list(arguments)
        for index, form in self._converted:
            values[index] = form.pack(values[index])
        return values[0] if len(values) == 1 else values or None

    def decode_arguments(self, payload: Payload) -> Arguments:
        decoded = self._argument_decoder.decode(payload)
        if self.layout is not None:
            return self.layout.arguments(decoded)
        if not self._forms:
            return ()
        values = [decoded] if len(self._forms) == 1 else list(astuple(decoded))
        for index, form in self._converted:
            values[index] = form.unpack(values[index])
        return values

    @cached_property
    def decode_result(self) -> Callable[[Payload], Any]:
        """Gives the result in its wire form, for `unpack_result`."""
        return msgpack.Decoder(self._result.type).decode

    @cached_property
    def _argument_decoder(self) -> msgpack.Decoder[Any]:
        types = [form.type for form in self._forms]
        if self.layout is not None or len(types) <= 1:
            return msgpack.Decoder(self.layout or (types[0] if types else None))
        fields = zip(self.parameters, types, strict=True)
        return msgpack.Decoder(defstruct(self.name, list(fields), bases=(Value,)))


OPERATIONS: dict[str, Operation] = {}
"""By name. The members of `Provider` fill it."""


def operation(code: int, *, label: str = "", **options: Any) -> Callable[[Method], Method]:
    """Declare a member of `Provider` as an operation. The options are fields of `Operation`."""

    def declare(method: Method) -> Method:
        name = method.__name__
        assert all(each.code != code for each in OPERATIONS.values()), f"code {code} is taken"
        OPERATIONS[name] = Operation(
            name, inspect.signature(method), code, label or name, **options
        )
        return method

    return declare
