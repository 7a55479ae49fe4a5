"""The parser of Azure's SQL filters and actions. docs/rules.md has the grammar.

A parenthesis can open a condition or a value. Both are parsed by the same methods and checked
where they are used, so the parser never backtracks.
"""

import math
from collections.abc import Mapping

from queue_runtime._model.filters import expressions as e
from queue_runtime._model.filters.actions import Statement
from queue_runtime._model.filters.facts import READABLE_FIELDS, SETTABLE_FIELDS
from queue_runtime._model.filters.operators import LONG_RANGE
from queue_runtime._model.filters.patterns import MAX_PATTERN_LENGTH, like_pattern
from queue_runtime._model.filters.tokens import Token, syntax_error, tokenize
from queue_runtime.errors import InvalidArgument

MAX_LENGTH = 1024
MAX_NESTING = 32
MAX_STATEMENTS = 32

_COMPARISONS = {"=": "==", "<>": "!=", "!=": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_WORDS = {"TRUE": True, "FALSE": False, "NULL": None}
_FIELDS = {name.lower(): name for name in READABLE_FIELDS}


def parse_filter(text: str, parameters: Mapping[str, object]) -> e.Condition:
    parser = _Parser(text, parameters)
    condition = parser.as_condition(parser.disjunction())
    parser.finish()
    return condition


def parse_action(text: str, parameters: Mapping[str, object]) -> tuple[Statement, ...]:
    parser = _Parser(text, parameters)
    statements = [parser.statement()]
    while parser.next.kind != "end":
        if len(statements) == MAX_STATEMENTS:
            raise parser.error(f"an action may have {MAX_STATEMENTS} statements at most")
        statements.append(parser.statement())
    parser.finish()
    return tuple(statements)


class _Parser:
    def __init__(self, text: str, parameters: Mapping[str, object]) -> None:
        if len(text) > MAX_LENGTH:
            raise InvalidArgument(
                f"the SQL expression has {len(text):,} characters; the limit is {MAX_LENGTH:,}"
            )
        self.text = text
        self.tokens = tokenize(text)[::-1]
        self.parameters = {name.lower(): value for name, value in parameters.items()}
        self.unused = {name.lower(): name for name in parameters}
        self.depth = 0

    @property
    def next(self) -> Token:
        return self.tokens[-1]

    def take(self, *kinds: str) -> Token | None:
        return self.tokens.pop() if self.next.kind in kinds else None

    def expect(self, what: str, *kinds: str) -> Token:
        if token := self.take(*kinds):
            return token
        raise self.error(f"expected {what}")

    def error(self, problem: str, token: Token | None = None) -> InvalidArgument:
        return syntax_error(self.text, token or self.next, problem)

    def finish(self) -> None:
        self.expect("the end of the expression", "end")
        if self.unused:
            name = next(iter(self.unused.values()))
            raise InvalidArgument(f"the SQL expression does not use the parameter {name[:60]!r}")

    def as_condition(self, parsed: e.Expression) -> e.Condition:
        if not isinstance(parsed, e.Condition):
            raise self.error("expected a comparison, since a value alone is not a condition")
        return parsed

    def as_value(self, parsed: e.Expression, start: Token) -> e.Expression:
        if isinstance(parsed, e.Condition):
            raise self.error("a condition is not a value", start)
        return parsed

    def statement(self) -> Statement:
        verb = self.expect("SET or REMOVE", "SET", "REMOVE")
        start = self.next
        target, value = self.source(), None
        if verb.kind == "SET":
            if isinstance(target, e.SystemField) and target.name not in SETTABLE_FIELDS:
                raise self.error(f"sys.{target.name} cannot be set", start)
            self.expect("=", "=")
            value = self.value()
        self.take(";")
        return Statement(target, value)

    def disjunction(self) -> e.Expression:
        parsed, operands = self.conjunction(), []
        while self.next.kind == "OR":
            operands.append(self.as_condition(parsed))
            self.tokens.pop()
            parsed = self.conjunction()
        return e.Or((*operands, self.as_condition(parsed))) if operands else parsed

    def conjunction(self) -> e.Expression:
        parsed, operands = self.negation(), []
        while self.next.kind == "AND":
            operands.append(self.as_condition(parsed))
            self.tokens.pop()
            parsed = self.negation()
        return e.And((*operands, self.as_condition(parsed))) if operands else parsed

    def negation(self) -> e.Expression:
        count = 0
        while self.take("NOT"):
            count += 1
        parsed = self.test()
        if not count:
            return parsed
        condition = self.as_condition(parsed)
        return e.Not(condition) if count % 2 else condition

    def test(self) -> e.Expression:
        if self.take("EXISTS"):
            self.expect("(", "(")
            source = self.source()
            self.expect(")", ")")
            return e.Exists(source)
        start = self.next
        left = self.sum()
        if isinstance(left, e.Condition):
            return left
        if token := self.take(*_COMPARISONS):
            return e.Comparison(_COMPARISONS[token.kind], left, self.value())
        condition: e.Condition
        if self.take("IS"):
            if not isinstance(left, e.Source):
                raise self.error("only a property can be tested with IS NULL", start)
            negated = self.take("NOT")
            self.expect("NULL", "NULL")
            condition = e.IsNull(left)
        else:
            negated = self.take("NOT")
            if self.take("IN"):
                condition = e.In(left, self.choices())
            elif self.take("LIKE"):
                condition = self.like(left)
            elif negated:
                raise self.error("expected IN or LIKE")
            else:
                return left
        return e.Not(condition) if negated else condition

    def choices(self) -> tuple[e.Expression, ...]:
        self.expect("(", "(")
        choices = [self.value()]
        while self.take(","):
            choices.append(self.value())
        self.expect("a comma or )", ")")
        return tuple(choices)

    def like(self, operand: e.Expression) -> e.Condition:
        pattern = self.pattern()
        escape = self.pattern() if self.take("ESCAPE") else e.constant("")
        if isinstance(pattern, e.Constant) and isinstance(escape, e.Constant):
            return e.Like(operand, like_pattern(pattern.value, escape.value))
        return e.ComputedLike(operand, pattern, escape)

    def pattern(self) -> e.Expression:
        start = self.next
        parsed = self.value()
        if isinstance(parsed, e.Constant) and (
            parsed.kind is not str or len(parsed.value) > MAX_PATTERN_LENGTH
        ):
            raise self.error(f"expected a string of up to {MAX_PATTERN_LENGTH:,} characters", start)
        return parsed

    def value(self) -> e.Expression:
        start = self.next
        return self.as_value(self.sum(), start)

    def sum(self) -> e.Expression:
        start = self.next
        first, rest = self.product(), []
        while token := self.take("+", "-"):
            operand_start = self.next
            rest.append((token.kind, self.as_value(self.product(), operand_start)))
        return e.Arithmetic(self.as_value(first, start), tuple(rest)) if rest else first

    def product(self) -> e.Expression:
        start = self.next
        first, rest = self.signed(), []
        while token := self.take("*", "/", "%"):
            operand_start = self.next
            rest.append((token.kind, self.as_value(self.signed(), operand_start)))
        return e.Arithmetic(self.as_value(first, start), tuple(rest)) if rest else first

    def signed(self) -> e.Expression:
        signs = []
        while token := self.take("+", "-"):
            signs.append(token.kind)
        symbol = "-" if signs.count("-") % 2 else "+"
        start = self.next
        if self.take("integer", "double"):
            number = (int if start.kind == "integer" else float)(symbol + start.text)
            if not (number in LONG_RANGE if start.kind == "integer" else math.isfinite(number)):
                raise self.error("the number does not fit in 64 bits", start)
            return e.constant(number)
        parsed = self.factor()
        return e.Signed(symbol, self.as_value(parsed, start)) if signs else parsed

    def factor(self) -> e.Expression:
        token = self.next
        if self.take("string"):
            return e.constant(token.unquoted())
        if self.take(*_WORDS):
            return e.constant(_WORDS[token.kind])
        if self.take("parameter"):
            name = token.text.lower()
            if name not in self.parameters:
                raise self.error("no value is given for this parameter", token)
            self.unused.pop(name, None)
            return e.constant(self.parameters[name])
        if token.kind == "(":
            return self.parenthesized()
        if token.kind not in ("name", "quoted"):
            raise self.error("expected a value")
        if token.kind == "quoted" or self.tokens[-2].kind != "(":
            return self.source()
        function = self.tokens.pop().text.lower()
        if function in ("p", "property"):
            return e.ComputedProperty(self.as_value(self.parenthesized(), token))
        if function != "newid":
            raise self.error("unknown function; there are newid, property and p", token)
        self.tokens.pop()
        self.expect("), since newid takes no argument", ")")
        return e.NewId()

    def parenthesized(self) -> e.Expression:
        if self.depth == MAX_NESTING:
            raise self.error(f"parentheses may nest {MAX_NESTING} deep at most")
        self.tokens.pop()
        self.depth += 1
        parsed = self.disjunction()
        self.depth -= 1
        self.expect(")", ")")
        return parsed

    def source(self) -> e.Source:
        first = self.expect("a property name", "name", "quoted")
        if not self.take("."):
            return e.Property(first.unquoted())
        scope = first.unquoted().lower()
        if scope not in ("sys", "user"):
            raise self.error("unknown scope; write a name that has a dot as [a.b]", first)
        name = self.expect("a property name", "name", "quoted")
        if scope == "user":
            return e.Property(name.unquoted())
        field = name.unquoted().lower()
        if field not in _FIELDS:
            hint = "; the subject is sys.Label" if field == "subject" else ""
            raise self.error(f"unknown system property{hint}", name)
        return e.SystemField(_FIELDS[field])
