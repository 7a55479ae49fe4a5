"""A translated rule selects what its original does, as the broker's own router judges both."""

import json
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import queue_runtime as qr
from queue_runtime._model.filters.translation import as_sql
from queue_runtime._protocols.sqs import envelope
from queue_runtime._providers.sqs.rule_tags import policy_for
from queue_runtime_broker.core.filters.router import Facts, Router
from queue_runtime_broker.operations.rules import stored_rule

TEXTS = ["", "a", "ab", "b", "ba", "a*b", "a%", "a'b", "\\", "!_", "\0"]
NUMBERS = [-1, 0, 0.0, 1, 1.5, 2, 2.0, 3]
VALUES = {"s": TEXTS, "t": TEXTS, "n": NUMBERS, "m": NUMBERS, "b": [True, False]}
PATTERNS = ["a", "a%", "%b", "%", "a%b", "%*%", "%\\", "a!%", "a_", "%%"]
ORDER = ["<", "<=", ">", ">="]

one_of = st.sampled_from
samples = st.lists(
    st.fixed_dictionaries({}, optional={k: one_of([*v, None]) for k, v in VALUES.items()}),
    min_size=8,
    max_size=8,
)


def literal(value):
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else str(value)


@st.composite
def comparisons(draw):
    name = draw(one_of("ssstnnnmb"))
    values, negation = one_of([*VALUES[name], None]).map(literal), draw(one_of(["", "NOT "]))
    symbol = draw(one_of(["=", "<>", "IN", *{"s": ["LIKE"] * 2, "n": ORDER}.get(name, [])]))
    if symbol == "IN":
        return f"{name} {negation}IN ({draw(values)}, {draw(values)})"
    if symbol == "LIKE":
        return f"{name} {negation}LIKE '{draw(one_of(PATTERNS))}' ESCAPE '!'"
    return f" {symbol} ".join(draw(st.permutations([name, draw(values)])))


conditions = st.recursive(
    comparisons() | one_of(["1=1", "1=0"]),
    lambda inner: st.builds(
        "{}({} {} {})".format, one_of(["", "NOT "]), inner, one_of(["AND", "OR"]), inner
    ),
    max_leaves=4,
)
correlations = st.builds(
    lambda s, n: qr.CorrelationFilter(properties={"s": s, "n": n}), one_of(TEXTS), one_of(NUMBERS)
)


def selects(filters, facts):
    rules = [("s", stored_rule(qr.Rule(f"r{n}", each))) for n, each in enumerate(filters)]
    copies = Router(rules).route(facts, uuid4)
    assert not any(copy.error for copy in copies)
    return bool(copies)


def on_sns(properties):
    """What a policy reads of a message that this library has published."""
    message = qr.Message("x", message_id="id", properties=properties)
    attributes = envelope.pack_for_policies(message).attributes
    texts = {name: each["StringValue"] for name, each in attributes.items()}
    return Facts(texts, attribute_types={k: v["DataType"] for k, v in attributes.items()})


def translated(*filters):
    return policy_for([qr.Rule(f"r{n}", each) for n, each in enumerate(filters)])


@settings(max_examples=100, deadline=None)
@given(st.lists(conditions | correlations, min_size=1, max_size=2), samples)
def test_a_policy_selects_what_its_rules_do(filters, messages):
    try:
        policy = translated(*filters)
    except qr.Unsupported:
        return
    for properties in messages:
        assert selects([policy or True], on_sns(properties)) == selects(filters, Facts(properties))


text_operators = st.builds(
    lambda name, text: {name: text}, one_of(["prefix", "suffix", "wildcard"]), one_of(TEXTS)
)
text_tests = one_of([*TEXTS, None]) | text_operators
text_tests |= st.fixed_dictionaries({"anything-but": one_of([*TEXTS, ["a", "b"]]) | text_operators})
number_tests = one_of([*NUMBERS, {"anything-but": [1, 2]}, {"numeric": [">", 0, "<=", 2]}])
number_tests |= st.fixed_dictionaries(
    {"numeric": st.tuples(one_of(["=", *ORDER]), one_of(NUMBERS))}
)
keys = {"s": text_tests, "n": number_tests, "b": st.booleans()}
flat = st.fixed_dictionaries(
    {}, optional={k: st.lists(v, min_size=1, max_size=2) for k, v in keys.items()}
).filter(bool)


@settings(max_examples=50, deadline=None)
@given(flat | st.builds(lambda a, b: {"t": ["a", "b"], "$or": [a, b]}, flat, flat), samples)
def test_sql_selects_what_its_policy_does(document, messages):
    policy = qr.PolicyFilter(json.dumps(document))
    sql = as_sql(qr.Rule("r", policy)).filter
    for properties in messages:
        assert selects([sql], Facts(properties)) == selects([policy], on_sns(properties))


@pytest.mark.parametrize(
    ("sql", "policy"),
    [
        ("kind = 'a' OR kind IN ('b')", {"kind": ["a", "b"]}),
        ("n > 1 AND 5 >= n", {"n": [{"numeric": [">", 1, "<=", 5]}]}),
        ("a <> 'x' AND a <> 'y'", {"a": [{"anything-but": ["x", "y"]}]}),
        ("a LIKE 'order.%' OR b = TRUE", {"$or": [{"a": [{"prefix": "order."}]}, {"b": [True]}]}),
    ],
)
def test_common_filters_are_translated(sql, policy):
    assert json.loads(translated(sql).policy) == policy


@pytest.mark.parametrize(
    "filter",
    [
        "a = b",
        "a + 1 = 2",
        "sys.Label = 'x'",
        "EXISTS(a)",
        "a LIKE 'x_'",
        "a > 0.000001",
        "a = 10000000000",
        "[a b] = 1",
        "prefix = 'a' OR b = 1",
        "a = 1 OR b = 1 OR c = 1 OR d = 1 OR e = 1 OR f = 1",
        qr.CorrelationFilter(subject="x"),
    ],
)
def test_what_a_policy_cannot_say_is_refused(filter):
    with pytest.raises(qr.Unsupported, match="SNS cannot express"):
        translated(filter)


@pytest.mark.parametrize(
    "policy",
    [
        qr.PolicyFilter('{"a": ["x"]}', "MessageBody"),
        qr.PolicyFilter('{"a": ["1", 1]}'),
        qr.PolicyFilter('{"a": [{"exists": false}]}'),
        qr.PolicyFilter('{"a": [{"cidr": "10.0.0.0/8"}]}'),
    ],
)
def test_what_sql_cannot_say_is_refused_and_quoted(policy):
    with pytest.raises(qr.Unsupported) as refusal:
        as_sql(qr.Rule("r", policy))
    assert policy.policy in str(refusal.value)
