"""A topic's settings as people write them, in the HTTP API and the configuration file."""

from collections.abc import Iterable
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from queue_runtime._model.topics import TOPIC_SETTINGS, TopicDefinition
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common.documents import QueueSettings


class TopicSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A topic's settings. Durations are seconds, and null turns a setting off."""

    name: str | UnsetType = UNSET
    ttl: float | UnsetType | None = UNSET
    duplicate_window: float | UnsetType | None = UNSET
    max_message_bytes: int | UnsetType = UNSET
    max_messages: int | UnsetType = UNSET
    max_bytes: int | UnsetType | None = UNSET

    def given(self, name: str) -> dict[str, Any]:
        """The settings that were given for the topic of this name."""
        if self.name not in (UNSET, name):
            raise InvalidArgument(f"name must be {name!r} or left out")
        return _given(self, TOPIC_SETTINGS)

    def definition(self, name: str) -> TopicDefinition:
        return TopicDefinition(name, **self.given(name))


class SubscriptionSettings(QueueSettings, frozen=True):
    """A queue's settings. `filter` is short for one rule, named `$Default`."""

    filter: str | bool | UnsetType = UNSET

    def queue_settings(self) -> QueueSettings:
        return QueueSettings(**_given(self, QueueSettings.__struct_fields__))


def _given(settings: Struct, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(settings, name)) is not UNSET}
