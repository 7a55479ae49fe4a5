"""What only Service Bus knows about a queue or a topic, kept in its settings."""

import msgspec

from queue_runtime_broker.core.settings import Settings

PROTOCOL = "servicebus"
AUTHORIZATION_RULES = "servicebus-authorization-rules"


class AzureSettings(msgspec.Struct, omit_defaults=True):
    """These are stored, so only add fields."""

    version: int
    duplicate_window_ms: int = 600_000
    batched: bool = True
    partitioned: bool = False
    express: bool = False
    metadata: str = ""
    ordered: bool = True


def azure_settings_of(settings: Settings) -> AzureSettings:
    stored = settings.protocol_data.get(PROTOCOL)
    return msgspec.json.decode(stored, type=AzureSettings) if stored else AzureSettings(1)


class _Named(msgspec.Struct):
    name: str


def rule_names(settings: Settings) -> tuple[str, ...]:
    """The names of the entity's own keys."""
    stored = settings.protocol_data.get(AUTHORIZATION_RULES, b"[]")
    return tuple(rule.name for rule in msgspec.json.decode(stored, type=list[_Named]))
