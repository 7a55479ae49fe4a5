"""The front ends, in the order in which each is asked whether an HTTP request is its own."""

from typing import Any

from queue_runtime_broker.frontends.aws_plugin import PLUGIN as AWS
from queue_runtime_broker.frontends.common.context import Plugin
from queue_runtime_broker.frontends.console.plugin import PLUGIN as CONSOLE
from queue_runtime_broker.frontends.native.plugin import PLUGIN as NATIVE
from queue_runtime_broker.frontends.servicebus.plugin import PLUGIN as SERVICE_BUS

# Keep the console last: it claims every request that the others do not.
PLUGINS: list[Plugin[Any]] = [
    NATIVE,
    SERVICE_BUS,
    AWS,
    CONSOLE,
]
