"""The console as the server lists it."""

import re

from queue_runtime_broker.frontends.common.context import Context, Frontend, Plugin, Section


class ConsoleSection(Section, frozen=True, kw_only=True):
    enabled: bool = True
    path_prefix: str = ""
    """The path under which a reverse proxy serves the console."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(/[\w~-][\w.~-]*)*/?", self.path_prefix, re.ASCII):
            raise ValueError("path_prefix must be a path such as /ops/queues")
        if f"{self.path_prefix}/".startswith("/v1/"):
            raise ValueError("path_prefix cannot be under /v1, where the HTTP API is")


def _create(context: Context, section: ConsoleSection) -> Frontend:
    if not section.enabled:
        return Frontend()
    from queue_runtime_broker.frontends.console.frontend import ConsoleFrontend

    return ConsoleFrontend(context)


PLUGIN = Plugin("console", ConsoleSection, _create)
