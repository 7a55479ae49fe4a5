"""Creating a queue, and the settings of a queue, a topic or a subscription."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime.errors import InvalidArgument, QueueExists
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.azure_settings import rule_names
from queue_runtime_broker.engine.names import is_topic, without_topic_prefix
from queue_runtime_broker.frontends.common import documents
from queue_runtime_broker.frontends.common.access import Forbidden, Right
from queue_runtime_broker.frontends.console.page_request import (
    FORM_REFUSALS,
    QUEUE,
    TOPIC,
    PageRequest,
    page,
)
from queue_runtime_broker.frontends.console.rendering import PREFIX, queue_url, redirect
from queue_runtime_broker.quantities import format_duration, format_size

_TYPED: dict[str, Callable[[Any], str]] = {
    "lock_duration": format_duration,
    "max_delivery_count": str,
    "ttl": format_duration,
    "duplicate_window": format_duration,
    "max_message_bytes": format_size,
    "max_messages": str,
    "max_bytes": format_size,
}
_CAN_BE_OFF = ("max_delivery_count", "ttl", "duplicate_window", "max_bytes")
_SWITCHES = ("sessions", "halt_sessions", "dead_letter_on_expiry")
_NOT_OF_TOPICS = (*_SWITCHES, "lock_duration", "max_delivery_count")


def _as_typed(definition: QueueDefinition) -> dict[str, str]:
    values = asdict(definition)
    typed = {
        name: "" if values[name] is None else show(values[name]) for name, show in _TYPED.items()
    }
    return typed | {name: "on" if values[name] else "" for name in _SWITCHES}


def _submitted(request: PageRequest) -> dict[str, str]:
    return {name: request.form.get(name, "").strip() for name in (*_TYPED, *_SWITCHES)}


def _settings_from(typed: dict[str, str]) -> documents.QueueSettings:
    document: dict[str, object] = {}
    for name, text in typed.items():
        if name not in (*_SWITCHES, *_CAN_BE_OFF) and not text:
            raise InvalidArgument(f"{name} needs a value")
        document[name] = bool(text) if name in _SWITCHES else text or None
    return documents.read(document, documents.QueueSettings, "setting")


@page("GET", f"{PREFIX}/new")
async def new_queue(request: PageRequest, refusal: Exception | None = None) -> web.Response:
    if not request.may("manage"):
        raise Forbidden(f"key {request.signed_in_key.name!r} lacks the manage right")
    return request.render_form(
        "settings",
        refusal,
        name=(request.form or request.query).get("name", ""),
        values=_submitted(request) if request.form else _as_typed(QueueDefinition("new")),
        was={},
        declared={},
    )


@page("POST", f"{PREFIX}/new")
async def create_queue(request: PageRequest) -> web.Response:
    name = request.form.get("name", "").strip()
    try:
        with request.checking("name"):
            request.signed_in_key.require(Right.MANAGE, name)
            definition = QueueDefinition(name)
        definition = _settings_from(_submitted(request)).applied_to(definition)
        await request.engine.create_queue(
            name, Settings().with_definition(definition), request.actor
        )
    except FORM_REFUSALS as error:
        if isinstance(error, QueueExists):
            request.checked_field = "name"
        return await new_queue(request, error)
    return redirect(queue_url(name, done="created"))


async def _declared(request: PageRequest) -> dict[str, str]:
    """The settings that a restart would set again, each with its table in the configuration."""
    return {
        setting: each.table
        for each in await request.declarations()
        for setting in ((*_TYPED, *_SWITCHES) if each.settings is None else each.settings)
    }


def _edited(request: PageRequest) -> tuple[dict[str, str], dict[str, str]]:
    """The submitted values, and those that the form started with."""
    values = _submitted(request)
    was = {setting: request.form.get(f"was_{setting}", "") for setting in values}
    fixed = _NOT_OF_TOPICS if is_topic(request.queue.name) else ("sessions",)
    # A browser leaves disabled fields out, as it does a box that is not ticked.
    disabled = [setting for setting in request.form.getall("disabled", []) if setting in was]
    return values | {setting: was[setting] for setting in (*fixed, *disabled)}, was


@page("GET", f"{QUEUE}/settings")
@page("GET", f"{TOPIC}/settings")
async def settings(request: PageRequest, refusal: Exception | None = None) -> web.Response:
    stored = request.queue.settings
    values = was = _as_typed(stored.definition(without_topic_prefix(request.queue.name)))
    if request.form:
        values, was = _edited(request)
    return request.render_form(
        "settings",
        refusal,
        values=values,
        was=was,
        declared=await _declared(request),
        key_names=rule_names(stored) if request.may("manage") else (),
    )


@page("POST", f"{QUEUE}/settings", Right.MANAGE)
@page("POST", f"{TOPIC}/settings", Right.MANAGE)
async def update_queue(request: PageRequest) -> web.Response:
    """Only what was edited is written, so a form left open undoes nobody else's change."""
    name, (values, was) = request.queue.name, _edited(request)
    changed = {setting: text for setting, text in values.items() if text != was[setting]}
    try:
        for setting, table in (await _declared(request)).items():
            if setting in changed:
                raise InvalidArgument(
                    f"{setting} is set in [{table}] of the configuration, so change it there"
                )
        edits = _settings_from(changed)
        await request.engine.update_queue(
            name,
            lambda old: old.with_definition(
                edits.applied_to(old.definition(without_topic_prefix(name)))
            ),
            request.actor,
        )
    except FORM_REFUSALS as error:
        return await settings(request, error)
    return request.redirect_to("settings", done="saved")
