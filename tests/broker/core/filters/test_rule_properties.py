"""The parser, the evaluator and the index on generated rules and messages."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from uuid import UUID

from hypothesis import given, settings
from hypothesis import strategies as st

from queue_runtime._model.filters.patterns import like_pattern
from queue_runtime_broker.core.filters.router import Facts, Router
from queue_runtime_broker.core.filters.rules import (
    CorrelationFilter,
    PolicyFilter,
    Rule,
    SqlAction,
    SqlFilter,
    check_rule,
    values_of,
)
from tests.fuzz.rules import route, sql_action, sql_filter, without_index

GUID = UUID(int=0xABC)
JSON_VALUES = [0, 1, 1.0, 1.000001, 2**53 + 1, 2.0**53, True, None, "x", "1", GUID.hex.upper()]
VALUES = [*JSON_VALUES, GUID, b"x", float("nan"), datetime(2026, 1, 1, tzinfo=UTC)]
LITERALS = ["0", "1", "1.0", "9007199254740993", "TRUE", "NULL", "'x'", "'1'", f"'{GUID}'"]

# Drawing a seed, and not each choice, lets an example hold many rules and messages cheaply.
chances = st.randoms(use_true_random=True)
few = settings(max_examples=30, deadline=None)


def condition(chance, test, depth=3):
    if not depth or chance.random() < 0.3:
        return test(chance)
    form = chance.choice(["{} AND {}", "{} AND {}", "({} AND {})", "({} OR {})", "NOT {}"])
    return form.format(condition(chance, test, depth - 1), condition(chance, test, depth - 1))


def any_test(chance):
    forms = ["{0} = {2}"] * 6 + [
        "{2} = {0}", "{0} IN ({2}, {3})", "{0} IN ({2}, {1})", "{0} = {1}", "{0} <> {2}",
        "{0} < {2}", "{2} >= {0}", "1 / {0} = {2}", "{0} + {1} = {2}", "{0} LIKE '%_%'",
        "{0} LIKE {1}", "{0} IS NULL", "EXISTS({0})", "{0} = newid()", "p({0}) = {2}", "{2} = {3}",
    ]  # fmt: skip
    names = chance.choices(["a", "A", "b", "c", "sys.Label"], k=2)
    return chance.choice(forms).format(*names, *chance.choices(LITERALS, k=2))


def any_policy(chance, depth=1):
    elements = JSON_VALUES * 2 + [{"exists": False}, {"prefix": "x"}, {"anything-but": 1}]
    keys = chance.sample("aAbc", chance.randint(1, 2))
    policy = {key: chance.sample(elements, chance.randint(1, 2)) for key in keys}
    if depth and chance.random() < 0.3:
        policy["$or"] = [any_policy(chance, 0), any_policy(chance, 0)]
    return policy


def any_values(chance, names, values, least=0):
    return {n: chance.choice(values) for n in chance.sample(names, chance.randint(least, 3))}


def any_rule(chance, name):
    kind = chance.random()
    if kind < 0.7:
        chosen = SqlFilter(condition(chance, any_test, chance.randint(1, 3)))
    elif kind < 0.8:
        properties = values_of(any_values(chance, "Abc", VALUES, 1))
        chosen = CorrelationFilter(subject=chance.choice([None, "x"]), properties=properties)
    else:
        scope = chance.choice(["MessageAttributes", "MessageBody"])
        chosen = PolicyFilter(json.dumps(any_policy(chance)), scope)
    rule = Rule(name, 0, chosen, chance.choice([None, None, SqlAction("SET id = newid()")]))
    check_rule(rule)
    return rule


@few
@given(chances)
def test_index_gives_the_results_of_evaluating_every_rule(chance):
    rules = [(chance.choice("st"), any_rule(chance, str(i))) for i in range(25)]
    indexed, plain = Router(rules), without_index(rules)
    for _ in range(25):
        body = json.dumps(any_values(chance, "aAbc", [*JSON_VALUES, [0, "x"]])).encode()
        system = chance.choice([{}, {"Label": "x"}, {"Label": str(GUID)}])
        facts = Facts(any_values(chance, "aAbc", VALUES), body, system)
        assert repr(route(indexed, facts)) == repr(route(plain, facts))


def number(chance, depth=2):
    if not depth or chance.random() < 0.3:
        return chance.choice(["a", "b", "c", "0", "1", "7"])
    forms = ["{} + {}", "{} - {}", "{} * {}", "({} - {})", "- {}", "{} / 2", "{} % -3"]
    return chance.choice(forms).format(number(chance, depth - 1), number(chance, depth - 1))


def integer_test(chance):
    forms = ["{} = {}", "{} <> {}", "{} < {}", "{} >= {}", "{} IN ({}, {})", "{} NOT IN ({}, {})"]
    return chance.choice(forms).format(*(number(chance) for _ in range(3)))


@few
@given(chances)
def test_integer_filters_agree_with_sqlite(chance):
    """SQLite's NULL behaves as an absent property does, and its integers divide the same way."""
    with closing(sqlite3.connect(":memory:")) as database:
        for _ in range(10):
            text = condition(chance, integer_test)
            values = any_values(chance, "abc", range(-8, 9), least=2)
            query = f"SELECT {text} FROM (SELECT ? AS a, ? AS b, ? AS c)"
            (expected,) = database.execute(query, [values.get(name) for name in "abc"]).fetchone()
            rules = {"1": SqlFilter(text), "0": SqlFilter(f"NOT ({text})")}
            router = Router((name, Rule("r", 0, each)) for name, each in rules.items())
            found = [int(copy.subscription) for copy in route(router, Facts(values))]
            assert found == ([] if expected is None else [expected]), (text, values)


@few
@given(chances)
def test_like_agrees_with_a_regular_expression(chance):
    for _ in range(100):
        pattern = "".join(chance.choices("aab%%%_\n", k=chance.randint(0, 6)))
        text = "".join(chance.choices("aaabb\n", k=chance.randint(0, 6)))
        expected = re.fullmatch(pattern.replace("%", ".*").replace("_", "."), text) is not None
        assert like_pattern(pattern, "").matches(text) is expected, (pattern, text)


@few
@given(st.text(min_size=1, max_size=30), st.text(max_size=30))
def test_any_name_and_string_can_be_quoted(name, value):
    text = "[{}] = '{}'".format(name.replace("]", "]]"), value.replace("'", "''"))
    (copy,) = route(Router([("s", Rule("r", filter=SqlFilter(text)))]), Facts({name: value}))
    assert copy.error is None


@few
@given(chances)
def test_any_tokens_are_refused_or_evaluated(chance):
    words = "a b ( ) = < + - , . ; ' [ @a sys p newid NOT AND OR IN IS LIKE ESCAPE SET REMOVE"
    for _ in range(30):
        text = " ".join(chance.choices(words.split() + LITERALS, k=chance.randint(0, 5)))
        sql_filter(f"a {text}".encode())
        sql_action(f"SET a = {text}".encode())
