"""The trees that every kind of filter compiles to, and their evaluation.

A condition gives true, false or `UNKNOWN`. An absent user property is `UNKNOWN`, and so is
whatever is computed from it. Null is `None`, an ordinary value.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import astuple

from queue_runtime._model.filters import operators
from queue_runtime._model.filters.facts import FIELD_DEFAULTS, Context
from queue_runtime._model.filters.operators import EvaluationError
from queue_runtime._model.filters.patterns import LikePattern, like_pattern

UNKNOWN: Final = object()


class Expression(Struct, frozen=True):
    def evaluate(self, context: Context) -> Any:
        """Raises `EvaluationError`, and nothing else."""
        raise NotImplementedError


class Condition(Expression, frozen=True):
    pass


class Source(Expression, frozen=True):
    """A fixed place in the message."""

    name: str

    def values(self, context: Context) -> Sequence[Any]:
        value = self.evaluate(context)
        return () if value is UNKNOWN else (value,)


def walk(tree: object) -> Iterator[Expression]:
    if isinstance(tree, Expression):
        yield tree
        tree = astuple(tree)
    if isinstance(tree, tuple):
        for part in tree:
            yield from walk(part)


class Constant(Expression, frozen=True):
    value: Any
    kind: type
    """Keeps 1, 1.0 and TRUE apart when trees are compared."""

    def evaluate(self, context: Context) -> Any:
        return self.value


def constant(value: object) -> Constant:
    return Constant(value, type(value))


class Property(Source, frozen=True):
    def evaluate(self, context: Context) -> Any:
        name = context.spelling(self.name)
        return UNKNOWN if name is None else context.facts.properties[name]


class SystemField(Source, frozen=True):
    def evaluate(self, context: Context) -> Any:
        value = context.facts.system.get(self.name)
        return FIELD_DEFAULTS.get(self.name) if value is None else value


class ComputedProperty(Expression, frozen=True):
    name: Expression

    def evaluate(self, context: Context) -> Any:
        name = self.name.evaluate(context)
        if name is UNKNOWN or name is None:
            return UNKNOWN
        return Property(_string("A property name", name)).evaluate(context)


class NewId(Expression, frozen=True):
    def evaluate(self, context: Context) -> Any:
        return context.new_id()


class Signed(Expression, frozen=True):
    symbol: str
    operand: Expression

    def evaluate(self, context: Context) -> Any:
        value = self.operand.evaluate(context)
        return UNKNOWN if value is UNKNOWN else operators.apply_sign(self.symbol, value)


class Arithmetic(Expression, frozen=True):
    """A whole chain is one node, so that only parentheses make a tree deeper."""

    first: Expression
    rest: tuple[tuple[str, Expression], ...]

    def evaluate(self, context: Context) -> Any:
        left = self.first.evaluate(context)
        for symbol, operand in self.rest:
            right = operand.evaluate(context)
            unknown = left is UNKNOWN or right is UNKNOWN
            left = UNKNOWN if unknown else operators.calculate(symbol, left, right)
        return left


class Comparison(Condition, frozen=True):
    symbol: str
    left: Expression
    right: Expression

    def evaluate(self, context: Context) -> Any:
        left, right = self.left.evaluate(context), self.right.evaluate(context)
        if left is UNKNOWN or right is UNKNOWN:
            return UNKNOWN
        return operators.compare(self.symbol, left, right)


class In(Condition, frozen=True):
    operand: Expression
    choices: tuple[Expression, ...]

    def evaluate(self, context: Context) -> Any:
        value = self.operand.evaluate(context)
        if value is UNKNOWN:
            return UNKNOWN
        result: object = False
        for choice in self.choices:
            other = choice.evaluate(context)
            if other is UNKNOWN:
                result = UNKNOWN
            elif operators.compare("==", value, other):
                return True
        return result


class Like(Condition, frozen=True):
    operand: Expression
    pattern: LikePattern

    def evaluate(self, context: Context) -> Any:
        value = self.operand.evaluate(context)
        if value is UNKNOWN:
            return UNKNOWN
        return value is not None and self.pattern.matches(operators.to_text(value))


class ComputedLike(Condition, frozen=True):
    operand: Expression
    pattern: Expression
    escape: Expression

    def evaluate(self, context: Context) -> Any:
        values = [part.evaluate(context) for part in (self.operand, self.pattern, self.escape)]
        if UNKNOWN in values:
            return UNKNOWN
        if None in values:
            return False
        value, pattern, escape = values
        compiled = like_pattern(_string("A LIKE pattern", pattern), _string("An escape", escape))
        return compiled.matches(operators.to_text(value))


class IsNull(Condition, frozen=True):
    source: Source

    def evaluate(self, context: Context) -> Any:
        value = self.source.evaluate(context)
        return value is None or value is UNKNOWN


class Exists(Condition, frozen=True):
    source: Source

    def evaluate(self, context: Context) -> Any:
        return self.source.evaluate(context) is not UNKNOWN


class OneOf(Condition, frozen=True):
    """Equality in correlation filters and policies, where another type just does not match."""

    source: Source
    choices: frozenset[tuple[bool, Any]]
    """Each value with whether it is a boolean, since Python finds `True` equal to 1."""

    def evaluate(self, context: Context) -> Any:
        return any((type(v) is bool, v) in self.choices for v in self.source.values(context))


def one_of(source: Source, values: Sequence[object]) -> OneOf:
    return OneOf(source, frozenset((type(value) is bool, value) for value in values))


class Not(Condition, frozen=True):
    operand: Condition

    def evaluate(self, context: Context) -> Any:
        value = self.operand.evaluate(context)
        return UNKNOWN if value is UNKNOWN else not value


class And(Condition, frozen=True):
    operands: tuple[Condition, ...]

    def evaluate(self, context: Context) -> Any:
        return _combine(self.operands, context, decisive=False)


class Or(Condition, frozen=True):
    operands: tuple[Condition, ...]

    def evaluate(self, context: Context) -> Any:
        return _combine(self.operands, context, decisive=True)


class Failure(Condition, frozen=True):
    description: str

    def evaluate(self, context: Context) -> Any:
        raise EvaluationError(self.description)


ALWAYS = And(())
NEVER = Or(())


def _combine(operands: tuple[Condition, ...], context: Context, decisive: bool) -> object:
    result: object = not decisive
    for operand in operands:
        value = operand.evaluate(context)
        if value is decisive:
            return decisive
        if value is UNKNOWN:
            result = UNKNOWN
    return result


def _string(label: str, value: object) -> str:
    if not isinstance(value, str):
        raise EvaluationError(f"{label} must be a string, not '{operators.type_name(value)}'.")
    return value
