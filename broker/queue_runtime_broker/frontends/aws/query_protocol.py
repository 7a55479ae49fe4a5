"""The Query protocol: form fields in, XML out."""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

import msgspec

from queue_runtime._model.body_text import ALWAYS_TEXT_BYTES
from queue_runtime._protocols.sqs import text
from queue_runtime_broker.frontends.aws.errors import (
    AwsError,
    echo,
    invalid_parameter,
    missing_parameter,
)
from queue_runtime_broker.frontends.aws.shapes import Reply, Shape
from queue_runtime_broker.frontends.common.long_text import PLACEHOLDER, LongText, spliced

CONTENT_TYPE = "text/xml"

S = TypeVar("S", bound=Shape)
_Tree = dict[str, Any]

_MAX_FIELDS = 2_000
_MAX_DEPTH = 8
# A parser would turn a bare carriage return into a line feed.
_ENTITIES = {"\r": "&#xD;", '"': "&quot;"}


@dataclass(frozen=True, slots=True, kw_only=True)
class QueryNames:
    """How one service's fields are named in this protocol."""

    namespace: str
    lists: Mapping[str, str]
    """The JSON name of each list in a request, by its Query name."""
    maps: Mapping[str, str]
    """The JSON name of each map in a request, by its Query name."""
    item_elements: Mapping[str, str]
    """The element for the items of each list in a reply."""
    pair_elements: Mapping[str, tuple[str, str]]
    """The elements for an entry of each map, and for the entry's name."""
    aliases: Mapping[str, str]
    """A second JSON name under which some action expects a field."""
    flattened: bool = True
    """Otherwise a list's items are each a `member` of it, and a map's are each an `entry`."""


def parse_form(*encoded: str) -> dict[str, str]:
    """The fields of a query string and a form body."""
    try:
        return {
            text.without_surrogates(name): text.without_surrogates(value)
            for part in encoded
            for name, value in parse_qsl(
                part, keep_blank_values=True, errors="surrogateescape", max_num_fields=_MAX_FIELDS
            )
        }
    except ValueError:
        raise _malformed(f"more than {_MAX_FIELDS} parameters") from None


def decode(names: QueryNames, form: dict[str, str], shape: type[S]) -> S:
    document = _structure(names, _tree(form))
    document |= {alias: document[name] for name, alias in names.aliases.items() if name in document}
    try:
        return msgspec.convert(document, shape, strict=False)
    except msgspec.ValidationError as error:
        raise invalid_parameter(f"A parameter is invalid: {echo(error)}") from None


def _malformed(reason: str) -> AwsError:
    return AwsError("MalformedQueryString", f"The request is malformed: {reason}.")


def _tree(form: dict[str, str]) -> _Tree:
    """`A.1.B=x` becomes `{"A": {"1": {"B": "x"}}}`."""
    root: _Tree = {}
    for name, value in form.items():
        *parents, leaf = name.split(".", _MAX_DEPTH)
        node: Any = root
        for part in parents:
            node = node.setdefault(part, {})
            if not isinstance(node, dict):
                break
        if not isinstance(node, dict) or leaf in node:
            raise _malformed(f"{echo(name)} conflicts with another parameter")
        node[leaf] = value
    return root


def _structure(names: QueryNames, node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    document: _Tree = {}
    for name, child in node.items():
        if name in names.lists:
            document[names.lists[name]] = [_structure(names, item) for item in _items(names, child)]
        elif name in names.maps:
            document[names.maps[name]] = dict(
                _pair(names, name, item) for item in _items(names, child)
            )
        else:
            document[name] = _structure(names, child)
    return document


def _items(names: QueryNames, node: Any) -> list[Any]:
    """Numbered children in order. A single item may go without its number."""
    if not names.flattened and isinstance(node, dict):
        node = node.get("member", node.get("entry", node))
    if not node:
        return []
    if isinstance(node, dict) and all(key.isascii() and key.isdigit() for key in node):
        return [node[key] for key in sorted(node, key=lambda key: (len(key), key))]
    return [node]


def _pair(names: QueryNames, parameter: str, item: Any) -> tuple[str, Any]:
    key = item.get("Name", item.get("Key", item.get("key"))) if isinstance(item, dict) else None
    if not isinstance(key, str):
        _, key_element = names.pair_elements.get(names.maps[parameter], ("", "Name"))
        raise missing_parameter(f"{parameter}.{key_element}")
    return key, _structure(names, item.get("Value", item.get("value", "")))


async def encode(
    names: QueryNames, action: str, reply: Reply | None, request_id: str
) -> list[bytes]:
    xml = _XmlWriter(names)
    result = "" if reply is None else xml.element(f"{action}Result", reply, action)
    metadata = xml.element("ResponseMetadata", {"RequestId": request_id})
    outline = xml.document(f"{action}Response", result + metadata)
    return await spliced(outline, xml.long_texts, lambda part: _escaped(part).encode())


def encode_error(names: QueryNames, error: AwsError, request_id: str) -> bytes:
    xml = _XmlWriter(names)
    details = {"Type": error.fault, "Code": error.code, "Message": error.message, "Detail": ""}
    content = xml.element("Error", details) + xml.element("RequestId", request_id)
    return xml.document("ErrorResponse", content)


class _XmlWriter:
    def __init__(self, names: QueryNames) -> None:
        self._names = names
        self.long_texts: list[LongText] = []
        """One for each placeholder written so far, in order."""

    def document(self, root: str, content: str) -> bytes:
        namespace = self._names.namespace
        return f'<?xml version="1.0"?><{root} xmlns="{namespace}">{content}</{root}>'.encode()

    def element(self, name: str, value: Any, action: str = "") -> str:
        match value:
            case msgspec.Struct():
                return self.element(name, msgspec.to_builtins(value))
            case dict():
                content = "".join(self._members(value, action))
            case list():
                content = "".join(self.element("member", item) for item in value)
            case bytes():
                content = base64.b64encode(value).decode()
            case bool():
                content = str(value).lower()
            case LongText():
                self.long_texts.append(value)
                content = PLACEHOLDER
            case _:
                content = _escaped(text.made_legal(str(value)))
        return f"<{name}>{content}</{name}>"

    def _members(self, structure: Reply, action: str) -> Iterator[str]:
        for name, value in structure.items():
            if not self._names.flattened:
                yield self._wrapped(name, value)
            elif name in self._names.pair_elements:
                element, key_element = self._names.pair_elements[name]
                for key, item in value.items():
                    yield self.element(element, {key_element: key, "Value": item})
            elif isinstance(value, list):
                element = self._names.item_elements.get(name, f"{action}ResultEntry")
                yield from (self.element(element, item) for item in value)
            else:
                yield self.element(name, value)

    def _wrapped(self, name: str, value: Any) -> str:
        if name not in self._names.maps:
            return self.element(name, value)
        entries = (self.element("entry", {"key": k, "value": v}) for k, v in value.items())
        return f"<{name}>{''.join(entries)}</{name}>"


def _escaped(content: str) -> str:
    """Escape with entities, as AWS does. Use CDATA if they would add half to a long text."""
    usual = escape(content, _ENTITIES)
    if len(usual) <= max(ALWAYS_TEXT_BYTES, len(content) * 3 // 2):
        return usual
    inner = content.replace("]]>", "]]]]><![CDATA[>").replace("\r", "]]>&#xD;<![CDATA[")
    return min(usual, f"<![CDATA[{inner}]]>", key=len)
