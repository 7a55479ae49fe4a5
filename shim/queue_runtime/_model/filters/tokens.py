"""Splitting the text of a SQL filter or action into tokens."""

import re
from typing import NamedTuple

from queue_runtime.errors import InvalidArgument

_KEYWORDS = {"AND", "OR", "NOT", "IS", "IN", "LIKE", "ESCAPE", "EXISTS", "SET", "REMOVE"}
_KEYWORDS |= {"NULL", "TRUE", "FALSE"}
_TOKEN = re.compile(
    r"""
      (?P<space>\s+)
    | (?P<double>[0-9]+(?:\.[0-9]+(?:[eE][+-]?[0-9]+)?|[eE][+-]?[0-9]+))
    | (?P<integer>[0-9]+)
    | (?P<string>'(?:[^']|'')*+')
    | (?P<quoted>\[(?:[^\]]|\]\])++\]|"(?:[^"]|"")++")
    | (?P<parameter>@[^\W\d_]\w*)
    | (?P<name>[^\W\d_]\w*)
    | (?P<symbol><>|!=|<=|>=|[=<>+\-*/%(),;.])
    | (?P<other>.)
    """,
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str
    """A symbol, a keyword in capitals, `end`, or the name of a group in `_TOKEN`."""
    text: str
    offset: int

    def unquoted(self) -> str:
        if self.kind not in ("string", "quoted"):
            return self.text
        closing = self.text[-1]
        return self.text[1:-1].replace(closing * 2, closing)


def tokenize(source: str) -> list[Token]:
    tokens = []
    for found in _TOKEN.finditer(source):
        kind, text = str(found.lastgroup), found[0]
        if kind == "symbol" or (text.isascii() and text.upper() in _KEYWORDS):
            kind = text.upper()
        if kind != "space":
            tokens.append(Token(kind, text, found.start()))
    return [*tokens, Token("end", "<EOF>", len(source))]


def syntax_error(source: str, token: Token, problem: str) -> InvalidArgument:
    """Lines count from 1 and columns from 0, as on Azure."""
    if token.kind == "other" and token.text in "'\"[":
        problem = "this quote is not closed, or encloses an empty name"
    line = source.count("\n", 0, token.offset) + 1
    column = token.offset - source.rfind("\n", 0, token.offset) - 1
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in token.text[:60])
    return InvalidArgument(
        "There was an error parsing the SQL expression. "
        f"[Token line={line}, column={column}, Token in error= {shown}, details= {problem}.]"
    )
