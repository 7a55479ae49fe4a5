"""The OpenAPI document, made from the routes so that it cannot fall behind them."""

import functools
import re
from typing import Any

import msgspec

from queue_runtime_broker.frontends.native import (  # noqa: F401 (they add their routes)
    history_routes,
    node_routes,
    topic_routes,
    transaction_routes,
)
from queue_runtime_broker.frontends.native.responses import Problem
from queue_runtime_broker.frontends.native.routes import VERSION
from queue_runtime_broker.frontends.native.routing import ROUTES, Route

Schema = dict[str, Any]

_DESCRIPTION = (
    "The HTTP API of a queue-runtime broker. Any argument may be given in the query string or in "
    "a JSON body. Durations are seconds. Each route below /v1/queues/{queue} is also served "
    "below /v1/topics/{topic}/subscriptions/{subscription}, for that subscription's messages."
)
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "An identical request with this key within 5 minutes gets the first outcome.",
    "schema": {"type": "string", "minLength": 1, "maxLength": 256},
}


@functools.cache
def document() -> Schema:
    routes = [route for methods in ROUTES.values() for route in methods.values()]
    used = [kind for route in routes for kind in (route.arguments, route.result) if kind]
    kinds = list(dict.fromkeys([Problem, *used]))
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    reference = dict(zip(kinds, references, strict=True))
    paths: dict[str, Schema] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": route.name,
            "summary": route.summary,
            "description": _rights(route),
            **_request(route, reference[route.arguments], schemas[route.arguments.__name__]),
            "responses": _responses(reference.get(route.result), reference[Problem]),
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "queue-runtime", "version": VERSION, "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"accessKey": {"type": "http", "scheme": "basic"}},
        },
        "security": [{"accessKey": []}, {}],
    }


def _rights(route: Route) -> str:
    if route.run is transaction_routes.transact:
        return "Needs the send right where it sends or cancels, and listen for its other steps."
    return f"Needs the {route.right} right." if route.right else "Any key will do."


def _request(route: Route, reference: Schema, arguments: Schema) -> Schema:
    parameters: list[Schema] = list(map(_path_parameter, re.findall(r"\{(\w+)\}", route.path)))
    if route.idempotency_key:
        parameters.append(_IDEMPOTENCY_KEY)
    if not route.raw_body and route.method not in ("GET", "DELETE"):
        body = {"required": bool(arguments["required"]), **_json(reference)}
        return {"parameters": parameters, "requestBody": body}
    for name, schema in arguments["properties"].items():
        as_json = any(option.get("type") == "object" for option in schema.get("anyOf", ()))
        form = _json(schema) if as_json else {"schema": schema}
        parameters.append({"name": name, "in": "query", **form})
    if route.raw_body:
        return {"parameters": parameters, "requestBody": {"content": {"*/*": {}}}}
    return {"parameters": parameters}


def _path_parameter(name: str) -> Schema:
    return {
        "name": name,
        "in": "path",
        "required": True,
        "description": f"The {name}'s name, with any '/' written as %2F.",
        "schema": {"type": "string"},
    }


def _responses(result: Schema | None, problem: Schema) -> Schema:
    done = {"description": "Done."}
    success = {"204": done} if result is None else {"200": done | _json(result)}
    return success | {"default": {"description": "The call failed.", **_json(problem)}}


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}
