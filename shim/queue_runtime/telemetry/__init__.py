"""Metrics, traces and logs. Only the names in `__all__` are public."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from queue_runtime._model.messages import Message
from queue_runtime.telemetry.logs import JsonFormatter

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from prometheus_client import CollectorRegistry

__all__ = ["JsonFormatter", "register_metrics", "trace_context"]

_tracing_is_on = False
_PROVIDER_FROM_ENVIRONMENT = "OTEL_PYTHON_TRACER_PROVIDER" in os.environ


def register_metrics(registry: CollectorRegistry) -> None:
    """Add this process's client metrics to a registry. `connect` does so for the default one."""
    from queue_runtime.telemetry import prometheus

    prometheus.register(registry)


def trace_context(message: Message) -> Context:
    """The OpenTelemetry context that a message was sent in, as a parent for spans of your own."""
    from queue_runtime.telemetry import tracing

    return tracing.context_of(message)


def tracing_is_on() -> bool:
    """Whether the application has set a tracer provider, which it may do after connecting."""
    global _tracing_is_on
    if not _tracing_is_on and (trace := sys.modules.get("opentelemetry.trace")):
        # `get_tracer_provider` reads the environment, which is too slow to do for every call.
        if getattr(trace, "_TRACER_PROVIDER", True) is None and not _PROVIDER_FROM_ENVIRONMENT:
            return False
        if current := getattr(trace, "get_tracer_provider", None):
            unset = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
            _tracing_is_on = not isinstance(current(), unset)
    return _tracing_is_on
