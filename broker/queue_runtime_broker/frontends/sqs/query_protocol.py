"""The Query protocol of older SDKs: flattened form fields in, XML out."""

import base64
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

import msgspec

from queue_runtime._model.body_text import ALWAYS_TEXT_BYTES
from queue_runtime_broker.frontends.common.long_text import PLACEHOLDER, LongText, spliced
from queue_runtime_broker.frontends.sqs import errors, text
from queue_runtime_broker.frontends.sqs.errors import SqsError, echo
from queue_runtime_broker.frontends.sqs.shapes import Reply, Shape

CONTENT_TYPE = "text/xml"

S = TypeVar("S", bound=Shape)
_Tree = dict[str, Any]

_NAMESPACE = "http://queue.amazonaws.com/doc/2012-11-05/"
_MAX_FIELDS = 2_000
_MAX_DEPTH = 8
# A parser would turn a bare carriage return into a line feed.
_ENTITIES = {"\r": "&#xD;", '"': "&quot;"}

# The Query name of a repeated field, and its name in JSON.
_LISTS = {
    "AttributeName": "AttributeNames",
    "MessageAttributeName": "MessageAttributeNames",
    "MessageSystemAttributeName": "MessageSystemAttributeNames",
    "TagKey": "TagKeys",
    "AWSAccountId": "AWSAccountIds",
    "ActionName": "Actions",
    "StringListValue": "StringListValues",
    "BinaryListValue": "BinaryListValues",
    "SendMessageBatchRequestEntry": "Entries",
    "DeleteMessageBatchRequestEntry": "Entries",
    "ChangeMessageVisibilityBatchRequestEntry": "Entries",
}
_MAPS = {
    "Attribute": "Attributes",
    "MessageAttribute": "MessageAttributes",
    "MessageSystemAttribute": "MessageSystemAttributes",
    "Tag": "Tags",
}
# Generators that ignore the model's singular names send the plural ones, which AWS accepts.
_LISTS |= {plural: plural for plural in _LISTS.values()}
_MAPS |= {plural: plural for plural in _MAPS.values()} | {"tags": "Tags"}

_ITEM_ELEMENTS = {
    "Messages": "Message",
    "QueueUrls": "QueueUrl",
    "queueUrls": "QueueUrl",
    "Failed": "BatchResultErrorEntry",
}
_PAIR_ELEMENTS = {
    "Attributes": ("Attribute", "Name"),
    "MessageAttributes": ("MessageAttribute", "Name"),
    "Tags": ("Tag", "Key"),
}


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


def decode(form: dict[str, str], shape: type[S]) -> S:
    document = _structure(_tree(form))
    if "Tags" in document:
        document["tags"] = document["Tags"]  # CreateQueue alone spells it in lower case.
    try:
        return msgspec.convert(document, shape, strict=False)
    except msgspec.ValidationError as error:
        raise errors.invalid(f"A parameter is invalid: {echo(error)}") from None


def _malformed(reason: str) -> SqsError:
    return SqsError("MalformedQueryString", f"The request is malformed: {reason}.")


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


def _structure(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    document: _Tree = {}
    for name, child in node.items():
        if name in _LISTS:
            document[_LISTS[name]] = [_structure(item) for item in _items(child)]
        elif name in _MAPS:
            document[_MAPS[name]] = dict(_pair(name, item) for item in _items(child))
        else:
            document[name] = _structure(child)
    return document


def _items(node: Any) -> list[Any]:
    """Numbered children in order. A single item may go without its number."""
    if not node:
        return []
    if isinstance(node, dict) and all(key.isascii() and key.isdigit() for key in node):
        return [node[key] for key in sorted(node, key=lambda key: (len(key), key))]
    return [node]


def _pair(parameter: str, item: Any) -> tuple[str, Any]:
    key = item.get("Name", item.get("Key")) if isinstance(item, dict) else None
    if not isinstance(key, str):
        raise errors.missing(f"{parameter}.{'Key' if _MAPS[parameter] == 'Tags' else 'Name'}")
    return key, _structure(item.get("Value", ""))


async def encode(action: str, reply: Reply | None, request_id: str) -> list[bytes]:
    result = "" if reply is None else _element(f"{action}Result", reply, action)
    metadata = _element("ResponseMetadata", {"RequestId": request_id})
    outline = _document(f"{action}Response", result + metadata)
    bodies = (message["Body"] for message in (reply or {}).get("Messages", ()))
    texts = [body for body in bodies if isinstance(body, LongText)]
    return await spliced(outline, texts, lambda part: _escaped(part).encode())


def encode_error(error: SqsError, request_id: str) -> bytes:
    message = text.made_legal(error.message)
    details = {"Type": error.fault, "Code": error.code, "Message": message, "Detail": ""}
    return _document(
        "ErrorResponse", _element("Error", details) + _element("RequestId", request_id)
    )


def _document(root: str, content: str) -> bytes:
    return f'<?xml version="1.0"?><{root} xmlns="{_NAMESPACE}">{content}</{root}>'.encode()


def _element(name: str, value: Any, action: str = "") -> str:
    match value:
        case Shape():
            return _element(name, msgspec.to_builtins(value))
        case dict():
            content = "".join(_members(value, action))
        case bytes():
            content = base64.b64encode(value).decode()
        case bool():
            content = str(value).lower()
        case LongText():
            content = PLACEHOLDER
        case _:
            content = _escaped(text.made_legal(str(value)))
    return f"<{name}>{content}</{name}>"


def _escaped(content: str) -> str:
    """With entities, as SQS writes it, unless they would add more than half to a long text."""
    usual = escape(content, _ENTITIES)
    if len(usual) <= max(ALWAYS_TEXT_BYTES, len(content) * 3 // 2):
        return usual
    inner = content.replace("]]>", "]]]]><![CDATA[>").replace("\r", "]]>&#xD;<![CDATA[")
    return min(usual, f"<![CDATA[{inner}]]>", key=len)


def _members(structure: Reply, action: str) -> Iterator[str]:
    for name, value in structure.items():
        if name in _PAIR_ELEMENTS:
            element, key_element = _PAIR_ELEMENTS[name]
            yield from (_element(element, {key_element: k, "Value": v}) for k, v in value.items())
        elif isinstance(value, list):
            element = _ITEM_ELEMENTS.get(name, f"{action}ResultEntry")
            yield from (_element(element, item) for item in value)
        else:
            yield _element(name, value)
