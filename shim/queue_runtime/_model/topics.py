"""A topic's settings, its subscriptions and their rules."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import timedelta
from typing import Any, Literal

from queue_runtime._model import limits, properties, validation
from queue_runtime._model.definitions import QueueDefinition, checked_queue_name
from queue_runtime._model.properties import PropertyValue
from queue_runtime._model.validation import Duration
from queue_runtime.errors import InvalidArgument

DEFAULT_RULE_NAME = "$Default"

RuleValues = Mapping[str, PropertyValue | timedelta]

RuleChange = Literal["create", "update", "replace"]
"""What to do with the rules given: add them, change those of their names, or keep only them."""


@dataclass(frozen=True, slots=True, init=False)
class TopicDefinition:
    """A topic's settings. Each has the meaning and the range that it has on a queue.

    A topic holds only its scheduled messages, so `max_messages` and `max_bytes` bound those.
    """

    name: str
    ttl: float | None
    duplicate_window: float | None
    max_message_bytes: int
    max_messages: int
    max_bytes: int | None

    def __init__(
        self,
        name: str,
        *,
        ttl: Duration | None = None,
        duplicate_window: Duration | None = None,
        max_message_bytes: int = limits.DEFAULT_MESSAGE_BYTES,
        max_messages: int = limits.DEFAULT_QUEUE_MESSAGES,
        max_bytes: int | None = None,
    ) -> None:
        checked = QueueDefinition(
            name,
            ttl=ttl,
            duplicate_window=duplicate_window,
            max_message_bytes=max_message_bytes,
            max_messages=max_messages,
            max_bytes=max_bytes,
        )
        for each in fields(self):
            object.__setattr__(self, each.name, getattr(checked, each.name))


TOPIC_SETTINGS = tuple(each.name for each in fields(TopicDefinition)[1:])


def topic_settings(definition: TopicDefinition | QueueDefinition) -> dict[str, Any]:
    return {name: getattr(definition, name) for name in TOPIC_SETTINGS}


@dataclass(frozen=True, slots=True, kw_only=True)
class CorrelationFilter:
    """Matches a message that has every field and property given here."""

    correlation_id: str | None = None
    message_id: str | None = None
    to: str | None = None
    reply_to: str | None = None
    subject: str | None = None
    session_id: str | None = None
    reply_to_session_id: str | None = None
    content_type: str | None = None
    properties: RuleValues = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in correlation_fields(self).items():
            validation.utf8(name, _string(name, value))
        object.__setattr__(self, "properties", _checked_values("properties", self.properties))


CORRELATION_FIELDS = tuple(each.name for each in fields(CorrelationFilter)[:-1])


def correlation_fields(given: object) -> dict[str, Any]:
    """The fields that a correlation filter sets, apart from its properties."""
    found = {name: getattr(given, name) for name in CORRELATION_FIELDS}
    return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True, slots=True)
class PolicyFilter:
    """An SNS filter policy, as JSON text."""

    policy: str
    scope: Literal["MessageAttributes", "MessageBody"] = "MessageAttributes"

    def __post_init__(self) -> None:
        validation.utf8("policy", _string("policy", self.policy))
        if self.scope not in ("MessageAttributes", "MessageBody"):
            raise InvalidArgument("scope must be 'MessageAttributes' or 'MessageBody'")


Filter = str | bool | CorrelationFilter | PolicyFilter


@dataclass(frozen=True, slots=True)
class Rule:
    """Selects messages for a subscription. The broker parses the SQL when the rule is stored.

    `filter` is SQL, a filter object, or True or False for every message or none. `action` is SQL
    that changes the copy. The parameters are the values of each one's `@names`.
    """

    name: str
    filter: Filter = True
    _: KW_ONLY
    action: str | None = None
    parameters: RuleValues = field(default_factory=dict)
    action_parameters: RuleValues = field(default_factory=dict)

    def __post_init__(self) -> None:
        checked_rule_name(self.name)
        if not isinstance(self.filter, Filter):
            raise InvalidArgument(
                "filter must be SQL, True, False, a CorrelationFilter or a PolicyFilter, "
                f"not {type(self.filter).__name__}"
            )
        if isinstance(self.filter, str):
            validation.utf8("filter", self.filter)
        elif self.parameters:
            raise InvalidArgument("only a SQL filter has parameters")
        if self.action is not None:
            validation.utf8("action", _string("action", self.action))
        elif self.action_parameters:
            raise InvalidArgument("action_parameters need an action")
        for name in ("parameters", "action_parameters"):
            object.__setattr__(self, name, _checked_values(name, getattr(self, name)))


@dataclass(frozen=True, slots=True)
class Subscription:
    """A subscription as it was when it was read."""

    name: str
    queue: str
    """The name of the queue that gets its copies."""
    definition: QueueDefinition | None
    """The settings of its own queue. None if it delivers to another queue, as SNS's do."""
    rules: tuple[Rule, ...]


def checked_rule_name(name: object) -> str:
    return validation.text("a rule's name", name, limits.MAX_ID_LENGTH, empty=False)


def checked_subscription_name(name: object) -> str:
    """Any subscription's name. One that SNS has made need not be fit for a queue."""
    return validation.text("a subscription's name", name, limits.MAX_LABEL_LENGTH, empty=False)


def subscription_path(topic: str, subscription: object) -> str:
    """The name of a subscription's own queue."""
    if "/" in (name := checked_queue_name(subscription)):
        raise InvalidArgument(f"a subscription's name cannot hold a '/', as {name!r} does")
    return checked_queue_name(f"{topic}/subscriptions/{name}")


def split_subscription_path(queue: str) -> tuple[str, str] | None:
    """The topic and the subscription, if this is the name of a subscription's own queue."""
    topic, _, name = queue.rpartition("/subscriptions/")
    return (topic, name) if topic and "/" not in name else None


def _string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a string, not {type(value).__name__}")
    return value


def _checked_values(label: str, values: object) -> RuleValues:
    if not isinstance(values, Mapping):
        raise InvalidArgument(f"{label} must be a mapping, not {type(values).__name__}")
    for name in values:
        _string(f"a name in {label}", name)
    # No message property is a duration, but `sys.TimeToLive` is compared with one.
    plain = {name: None if isinstance(v, timedelta) else v for name, v in values.items()}
    durations = {name: v for name, v in values.items() if isinstance(v, timedelta)}
    return {**properties.checked_relayed(plain), **durations}
