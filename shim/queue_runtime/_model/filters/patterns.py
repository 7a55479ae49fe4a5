"""`LIKE` patterns and SNS wildcards, matched without backtracking.

A pattern is pieces of fixed length with gaps between them. The first and last pieces have only one
possible place. Each other piece takes the leftmost place that fits, which leaves the most room for
the rest, so no choice is ever revisited.
"""

import re

from msgspec import Struct

from queue_runtime._model.filters.operators import EvaluationError

MAX_PATTERN_LENGTH = 1024
MAX_SEARCH_STEPS = 2**22


class _Piece(Struct, frozen=True):
    text: str
    expression: re.Pattern[str] | None = None
    """Only for a piece with `_` in it. It has no repetition and no alternatives."""

    def is_at(self, text: str, start: int) -> bool:
        if self.expression is None:
            return text.startswith(self.text, start)
        return self.expression.match(text, start) is not None

    def find(self, text: str, start: int, end: int) -> int:
        if self.expression is None:
            return text.find(self.text, start, end)
        found = self.expression.search(text, start, end)
        return found.start() if found else -1


class Wildcard(Struct, frozen=True):
    pieces: tuple[_Piece, ...]

    def matches(self, text: str) -> bool:
        first, last = self.pieces[0], self.pieces[-1]
        start, end = len(first.text), len(text) - len(last.text)
        if len(self.pieces) == 1:
            return end == 0 and first.is_at(text, 0)
        if start > end or not first.is_at(text, 0) or not last.is_at(text, end):
            return False
        for piece in self.pieces[1:-1]:
            found = piece.find(text, start, end)
            if found < 0:
                return False
            start = found + len(piece.text)
        return True


def wildcard(literals: list[str]) -> Wildcard:
    """Matches the literals in order, with any text between them."""
    return Wildcard(tuple(_Piece(literal) for literal in literals))


class LikePattern(Struct, frozen=True):
    """Neither `%` nor `_` matches a newline, so each line is matched by itself."""

    lines: tuple[Wildcard, ...]
    steps_per_character: int
    """The longest piece that has a `_` and must be searched for. Without one, cost is linear."""

    def matches(self, text: str) -> bool:
        if len(text) * self.steps_per_character > MAX_SEARCH_STEPS:
            raise EvaluationError("The text is too long to search for this LIKE pattern.")
        if text.count("\n") != len(self.lines) - 1:
            return False
        return all(map(Wildcard.matches, self.lines, text.split("\n")))


def like_pattern(pattern: str, escape: str) -> LikePattern:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise EvaluationError(f"A LIKE pattern may have {MAX_PATTERN_LENGTH:,} characters at most.")
    lines: list[list[list[str | None]]] = [[[]]]
    escaped = False
    for character in pattern:
        if not escaped and character == escape[:1]:
            escaped = True
            continue
        if character == "\n":
            lines.append([[]])
        elif character == "%" and not escaped:
            lines[-1].append([])
        else:
            lines[-1][-1].append(None if character == "_" and not escaped else character)
        escaped = False
    return LikePattern(
        tuple(Wildcard(tuple(map(_piece, line))) for line in lines),
        max((len(piece) for line in lines for piece in line[1:-1] if None in piece), default=0),
    )


def _piece(characters: list[str | None]) -> _Piece:
    text = "".join(character or "_" for character in characters)
    if None not in characters:
        return _Piece(text)
    return _Piece(text, re.compile("".join(re.escape(c) if c else "." for c in characters)))
