"""SNS filter policies."""

import json
from uuid import uuid4

import pytest

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.filters.router import Facts, Router
from queue_runtime_broker.core.filters.rules import PolicyFilter, Rule, check_rule


def checked(policy, scope="MessageBody"):
    text = policy if isinstance(policy, str) else json.dumps(policy)
    rule = Rule("r", filter=PolicyFilter(text, scope))
    check_rule(rule)
    return rule


def matches(rule, facts):
    return [copy.error for copy in Router([("s", rule)]).route(facts, uuid4)] == [None]


def matches_body(policy, body):
    return matches(checked(policy), Facts({}, json.dumps(body).encode()))


def matches_attributes(policy, properties, types=None):
    return matches(checked(policy, "MessageAttributes"), Facts(properties, b"", {}, types or {}))


@pytest.mark.parametrize("check", [matches_body, matches_attributes])
@pytest.mark.parametrize(
    ("element", "matching", "others"),
    [
        ("text", ["text"], ["Text", "text ", None]),
        (100, [100, 100.0], ["100", 101]),
        (1, [1], [True]),
        (100.1234567, [100.123456789], [100.1235]),
        (True, [True], [1, "true", False]),
        (None, [None], ["null", 0, ""]),
        ({"prefix": "1*"}, ["1*", "1*b"], ["1b", "b1*", 1]),
        ({"suffix": ".png"}, ["a.png"], ["a.PNG", "a.pngs"]),
        ({"equals-ignore-case": "aB"}, ["Ab"], ["abc", 1]),
        ({"wildcard": "a*b*c"}, ["abc", "a\nb_c"], ["acb", "abcd", 1]),
        ({"wildcard": "a\\**"}, ["a*b"], ["ab"]),
        ({"anything-but": "a"}, ["b", 1], ["a"]),
        ({"anything-but": [1, 2]}, [3, "1", True], [1, 2.0]),
        ({"anything-but": {"prefix": "a"}}, ["ba"], ["ab"]),
        ({"anything-but": {"suffix": "a"}}, ["ab"], ["ba"]),
        ({"anything-but": {"wildcard": "*a*"}}, ["b"], ["bab"]),
        ({"numeric": ["=", 1]}, [1, 1.0], ["1", True, 2]),
        ({"numeric": ["<", 1]}, [0.5], [1]),
        ({"numeric": ["<=", 1]}, [1], [1.5]),
        ({"numeric": [">=", 1]}, [1], [0]),
        ({"numeric": [">", 0, "<=", 5]}, [0.1, 5], [0, 5.1]),
        ({"cidr": "10.0.0.0/24"}, ["10.0.0.255"], ["10.0.1.0", "::1", "x", 167772161]),
        ({"cidr": "2001:db8::/32"}, ["2001:db8::1"], ["2001:db9::1", "10.0.0.1"]),
        ({"exists": True}, ["a", 0, False], [None, ""]),
    ],
    ids=str,
)
def test_operator(check, element, matching, others):
    policy = {"k": [element]}
    assert [value for value in matching + others if check(policy, {"k": value})] == matching
    assert not check(policy, {"K": matching[0]})


@pytest.mark.parametrize(
    ("policy", "body", "expected"),
    [
        ({"a": [1], "b": [2, 3]}, {"a": 1, "b": 3, "c": 0}, True),
        ({"a": [1], "b": [2, 3]}, {"a": 1}, False),
        ({"a": [1, {"prefix": "x"}]}, {"a": "xy"}, True),
        ({"a": [{"anything-but": 1}]}, {"a": [1, 2]}, True),
        ({"a": [{"exists": False}]}, {"a": []}, True),
        ({"a": [{"exists": False}]}, {"a": None}, False),
        ({"a": [{"exists": False}]}, [], False),
        ({"a": [{"exists": True}]}, {"a": {"b": 1}}, False),
        ({"a": {"b": [1]}}, {"a": [[{"b": [[1]]}]]}, True),
        ({"a": {"b": [1]}}, {"a.b": 1}, True),
        ({"a.b": [1]}, {"a": {"b": 1}}, True),
        ({"a.b": [1]}, {"a": 1}, False),
        ({"a": {"b": [1], "c": [2]}}, {"a": [{"b": 1}, {"c": 2}]}, True),
        ({"a": [1], "$or": [{"b": [1]}, {"c": [1]}]}, {"a": 1, "c": 1}, True),
        ({"a": [1], "$or": [{"b": [1]}, {"c": [1]}]}, {"c": 1}, False),
        ({"a": {"$or": [{"b": [1]}, {"$or": [{"c": [1]}, {"d": [1]}]}]}}, {"a": {"d": 1}}, True),
        ({"$or": [{"prefix": "a"}, {"prefix": "b"}]}, {"$or": "b"}, True),
        ({"a": [{"numeric": [">", 1]}]}, {"a": 10**400}, True),
        ({}, "anything", True),
    ],
)
def test_policy_on_a_body(policy, body, expected):
    assert matches_body(policy, body) is expected


@pytest.mark.parametrize("body", [b"", b"text", b'{"a": "\xff"}', b'{"a":' + b"[" * 9999], ids=len)
def test_unreadable_body_matches_nothing(body):
    assert not matches(checked({"z": [{"exists": False}]}), Facts({}, body))


@pytest.mark.parametrize(
    ("element", "value", "declared", "expected"),
    [
        ("b", '["a", "b"]', "String.Array", True),
        ("b", '["a", "b"]', "String.Array.label", True),
        ("b", '["a", "b"]', "String", False),
        (100, "100", "String.Array", True),
        (100, "[100", "String.Array", False),
        (0.1, "0.10000000000000000000001", "Number", True),
        ({"exists": True}, b"x", "Binary", False),
        ({"exists": False}, b"x", "Binary", True),
    ],
)
def test_attribute_is_read_by_its_type(element, value, declared, expected):
    assert matches_attributes({"k": [element]}, {"k": value}, {"k": declared}) is expected


def test_message_without_attributes_does_not_match_exists_false():
    assert not matches_attributes({"k": [{"exists": False}]}, {})


def test_nesting_is_refused_for_attributes():
    with pytest.raises(InvalidArgument, match="does not support nested"):
        checked({"a": {"b": [1]}}, "MessageAttributes")


@pytest.mark.parametrize(
    "policy",
    [
        lambda more: {key: [1] for key in "abcdef"[: 5 + more]},
        lambda more: {"a": [1] * (150 + more)},
        lambda more: {"a": {"b": {"c": [1] * 5}}, "d": {"e": [1] * (5 + more)}},
        lambda more: {"a": [1, 2], "$or": [{"b": [1] * 70}, {"c": [1] * (5 + more)}]},
        lambda more: {"a": [{"wildcard": "a*" * (3 + more)}]},
        lambda more: {"a": [{"wildcard": "a*"}] * (10 + more)},
        lambda more: '{"a": [1]}'.ljust(256 * 1024 + more),
    ],
)
def test_limit_is_exact(policy):
    checked(policy(0))
    with pytest.raises(InvalidArgument, match=r"too complex|can not"):
        checked(policy(1))


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ("{", "failed to parse JSON"),
        ("[]", "not an object"),
        ('{"a":' * 40 + "[1]" + "}" * 40, "too complex"),
        ({"a": 1}, '"a" must be an object or an array'),
        ({"a": []}, "Empty arrays"),
        ({"a": {}}, "Empty objects"),
        ({"a": [[1]]}, "Match value must be"),
        ({"a": [{"prefix": "a", "suffix": "b"}]}, "Only one key"),
        ({"a": [{"regex": "a"}]}, "Unrecognized match type regex"),
        ({"$or": [{"a": [1]}]}, "Unrecognized match type a"),
        ({"a": [{"prefix": ["a"]}]}, "prefix match pattern must be a string"),
        ({"a": [{"exists": 1}]}, "either true or false"),
        ({"a": [{"anything-but": None}]}, "Value of anything-but"),
        ({"a": [{"anything-but": {"cidr": "a"}}]}, "Unsupported anything-but"),
        ({"a": [{"numeric": []}]}, "Invalid member"),
        ({"a": [{"numeric": ["!=", 1]}]}, "Unrecognized numeric range operator"),
        ({"a": [{"numeric": [">", "1"]}]}, "Value of > must be numeric"),
        ({"a": [{"numeric": ["<", 2, ">", 1]}]}, "Too many elements"),
        ({"a": [{"numeric": [">", 1, ">", 2]}]}, "Bad numeric range operator"),
        ({"a": [{"numeric": [">", 2, "<", 2]}]}, "Bottom must be less than top"),
        ({"a": [{"cidr": "10.0.0.0"}]}, "one '/' required"),
        ({"a": [{"cidr": "x/8"}]}, "Nonstandard IP address"),
        ({"a": [{"cidr": "10.0.0.0/33"}]}, "mask bits"),
    ],
)
def test_bad_policy_is_refused(policy, reason):
    with pytest.raises(InvalidArgument, match=f"^FilterPolicy: .*{reason}"):
        checked(policy)
