"""Bounds on the work that the native API has in hand, over all connections."""

from typing import Annotated

from msgspec import Meta

from queue_runtime._model.limits import MIB
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.frontends.common.context import Section


class NativeSection(Section, frozen=True, kw_only=True):
    max_calls: Annotated[int, Meta(ge=1)] = 10_000
    max_long_polls: Annotated[int, Meta(ge=1)] = 10_000
    max_pending_bytes: Annotated[int, Meta(ge=MIB)] = 256 * MIB


def calls_in(arguments: object) -> int:
    """Long polls are counted apart, so that they cannot keep out the sends they wait for."""
    return 0 if getattr(arguments, "wait", None) else 1


class Load:
    """The native front end's quotas, which HTTP requests and sockets share."""

    def __init__(self, section: NativeSection) -> None:
        self.calls = Quota.for_setting("native.max_calls", section.max_calls)
        self.long_polls = Quota.for_setting("native.max_long_polls", section.max_long_polls)
        self.bytes = Quota.for_setting("native.max_pending_bytes", section.max_pending_bytes)
