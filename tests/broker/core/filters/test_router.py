"""Stored rules, correlation filters, the copies that rules make, and what the index saves."""

import json
from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import msgspec
import pytest

from queue_runtime._model.filters import expressions
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.filters.router import Copy, Facts, Router
from queue_runtime_broker.core.filters.rules import (
    CorrelationFilter,
    FalseFilter,
    PolicyFilter,
    Rule,
    SqlAction,
    SqlFilter,
    Value,
    check_rule,
    values_of,
)

VALUES = [
    "1", 1, 2**40, 1.0, float("-inf"), float("nan"), True, None, b"\xff", UUID(int=1),
    datetime(2026, 1, 1, tzinfo=UTC), timedelta(days=-1, microseconds=1),
]  # fmt: skip


def sql(name, text, action=None):
    return Rule(name, filter=SqlFilter(text), action=action and SqlAction(action))


def route(rules, facts):
    return Router(("s", rule) for rule in rules).route(facts, uuid4)


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_value_survives_storage(codec, value):
    rule = Rule("r", filter=CorrelationFilter(properties=values_of({"v": value})))
    (stored,) = {rule, codec.decode(codec.encode(rule), type=Rule)}
    assert repr(stored.filter.properties[0].value) == repr(value)


def test_stored_names_do_not_change():
    text = """[
        {"name": "$Default"},
        {"name": "a", "created_at": 1, "filter": {"type": "false"}},
        {"name": "b", "filter": {"type": "policy", "policy": "{}", "scope": "MessageBody"}},
        {"name": "c", "filter": {"type": "sql", "expression": "a=@a",
            "parameters": [{"name": "@a", "type": "long", "text": "1"}]}},
        {"name": "d", "action": {"expression": "SET a=@a",
            "parameters": [{"name": "@a", "type": "duration", "text": "PT1H"}]},
         "filter": {"type": "correlation", "correlation_id": "1", "message_id": "2", "to": "3",
            "reply_to": "4", "subject": "5", "session_id": "6", "reply_to_session_id": "7",
            "content_type": "8", "properties": [{"name": "p", "type": "null", "text": ""}]}}
    ]"""
    rules = msgspec.json.decode(text, type=list[Rule])
    assert json.loads(msgspec.json.encode(rules)) == json.loads(text)
    assert [rule.name for rule in rules if rule.is_correlation] == ["d"]


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (CorrelationFilter(), "at least one"),
        (CorrelationFilter(to="x" * 1025), "1,024"),
        (CorrelationFilter(to="\ud800"), "surrogate"),
        (CorrelationFilter(properties=values_of({"a": 1, "A": 2})), "twice"),
        (CorrelationFilter(properties=values_of({"a": "x" * 65536})), "65,536"),
        (CorrelationFilter(properties=(Value("a", "int", "2147483648"),)), "not a valid int"),
        (CorrelationFilter(properties=(Value("a", "duration", "1h"),)), "not a valid duration"),
    ],
)
def test_bad_correlation_filter_is_refused(given, reason):
    with pytest.raises(InvalidArgument, match=reason):
        check_rule(Rule("r", filter=given))


@pytest.mark.parametrize(
    ("field", "name"),
    [
        ("correlation_id", "CorrelationId"), ("message_id", "MessageId"), ("to", "To"),
        ("reply_to", "ReplyTo"), ("subject", "Label"), ("session_id", "SessionId"),
        ("reply_to_session_id", "ReplyToSessionId"), ("content_type", "ContentType"),
    ],
)  # fmt: skip
def test_correlation_field_compares_with_case(field, name):
    rules = [Rule(text, filter=CorrelationFilter(**{field: text})) for text in "xX"]
    assert route(rules, Facts({}, b"", {name: "x"})) == [Copy("s", ("x",))]


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"N": 1.0, "s": "x", "more": 0}, [Copy("s", ("r",))]),
        ({"n": 1}, []),
        ({"n": 1, "s": "X"}, []),
        ({"n": "1", "s": "x"}, []),
        ({"n": True, "s": "x"}, []),
    ],
)
def test_correlation_filter_needs_every_property(properties, expected):
    rule = Rule("r", filter=CorrelationFilter(properties=values_of({"n": 1, "s": "x"})))
    assert route([rule], Facts(properties)) == expected


def test_only_rules_with_actions_make_copies_of_their_own():
    correlated = Rule("d", filter=CorrelationFilter(to="t"), action=SqlAction("SET y = n"))
    rules = [Rule("$Default"), sql("b", "n = 1", "SET n = 2"), sql("c", "n = 1"), correlated]
    assert route(rules, Facts({"n": 1}, b"", {"To": "t"})) == [
        Copy("s", ("$Default", "c")),
        Copy("s", ("b",), {"n": 2, "RuleName": "b"}),
        Copy("s", ("d",), {"n": 1, "RuleName": "d", "y": 1}),
    ]


def test_failing_rule_does_not_stop_the_others():
    properties = {"n": 1, "DeadLetterSource": "FilteringEngine"}
    error = ("FilterException", "Attempted to divide by zero.")
    assert route([sql("bad", "n / 0 = 1"), Rule("good")], Facts({"n": 1})) == [
        Copy("s", ("bad",), properties, error=error),
        Copy("s", ("good",)),
    ]


def test_stored_rule_that_does_not_compile_fails_its_own_copy():
    bad, good = route([sql("bad", "=="), Rule("good")], Facts())
    assert (bad.error[0], good.error) == ("FilterException", None)


def test_constant_rules_have_a_fixed_answer():
    rules = [Rule("r"), sql("r", "1=1"), sql("r", "1=0", "SET a=1"), Rule("r", 0, FalseFilter())]
    assert Router(zip("abcd", rules, strict=True)).fixed == [Copy("a", ("r",)), Copy("b", ("r",))]


def test_no_rules_make_no_copies():
    assert Router([]).fixed == []


@pytest.mark.parametrize(
    "rule",
    [sql("r", "a=1"), sql("r", "p('a')=1"), sql("r", "1/0=1"), sql("r", "1=1", "SET a=1")],
)
def test_rule_that_reads_or_changes_has_no_fixed_answer(rule):
    assert Router([("a", Rule("r")), ("b", rule)]).fixed is None


@pytest.mark.parametrize(
    "make",
    [
        lambda i: SqlFilter(f"n = {i}"),
        lambda i: SqlFilter(f"p{i} = 1"),
        lambda i: SqlFilter(f"id = '{UUID(int=i)}'"),
        lambda i: SqlFilter(f"sys.Label IN ('s{i}', 'other')"),
        lambda i: SqlFilter(f"kind = 'k' AND n > -{i} AND {i} = n AND n + {i} > 0"),
        lambda i: CorrelationFilter(subject=f"s{i}", properties=values_of({"kind": "k"})),
        lambda i: PolicyFilter(f'{{"kind": ["k"], "n": [{i}, "x"]}}'),
        lambda i: PolicyFilter(f'{{"a": {{"b": [{i}]}}}}', "MessageBody"),
    ],
)
def test_work_does_not_grow_with_equality_rules(make, monkeypatch):
    given = {"kind": "k", "n": 7, "p7": 1, "id": UUID(int=7)}
    facts = Facts(given, b'{"a": {"b": 7}}', {"Label": "s7"})
    router = Router((str(i), Rule("r", filter=make(i))) for i in range(300))
    calls = []
    for node in (expressions.Comparison, expressions.In, expressions.OneOf):
        monkeypatch.setattr(
            node, "evaluate", lambda *a, real=node.evaluate: calls.append(1) or real(*a)
        )
    assert router.route(facts, uuid4) == [Copy("7", ("r",))]
    assert 0 < len(calls) < 10
