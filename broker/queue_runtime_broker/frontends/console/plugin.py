"""The console as the server lists it."""

from queue_runtime_broker.frontends.common.context import Context, Frontend, Plugin, Section


class ConsoleSection(Section, frozen=True, kw_only=True):
    enabled: bool = True


def _create(context: Context, section: ConsoleSection) -> Frontend:
    if not section.enabled:
        return Frontend()
    from queue_runtime_broker.frontends.console.frontend import ConsoleFrontend

    return ConsoleFrontend(context)


PLUGIN = Plugin("console", ConsoleSection, _create)
