"""Every operator in both scopes, from Publish to the queue."""

import json

import pytest

from tests.support.sns_frontend import SnsTopic
from tests.support.sqs_frontend import refused, string

ABSENT = object()

# What the policy has under its key, values that match, and values that do not.
OPERATORS = [
    (["red", "blue"], ["red", "blue", ["green", "red"]], ["Red", "green", ["green"], ABSENT]),
    ([100], [100, 100.0, [1, 100]], ["100", 101]),
    ([True], [[True]], [[False], "true", 1]),
    ([None], [[None]], ["null", ABSENT]),
    ([{"prefix": "ba"}], ["ba", "ball"], ["aba", "Ball", 1]),
    ([{"suffix": "ll"}], ["ball"], ["balls", ABSENT]),
    ([{"equals-ignore-case": "Red"}], ["rED"], ["reds"]),
    ([{"wildcard": "a*c*"}], ["ac", "abcd"], ["bac", "ab"]),
    ([{"anything-but": "red"}], ["blue", 1, ["red", "blue"]], ["red", ["red"], ABSENT]),
    ([{"anything-but": [1, 2]}], [3, "1"], [1, 2]),
    ([{"anything-but": {"prefix": "a"}}], ["ba"], ["ab"]),
    ([{"anything-but": {"suffix": "a"}}], ["ab"], ["ba"]),
    ([{"anything-but": {"wildcard": "a*c"}}], ["abd"], ["abc"]),
    ([{"numeric": ["=", 1.5]}], [1.5, 1.500001], [1.6, "1.5"]),
    ([{"numeric": ["<", 0]}], [-1], [0]),
    ([{"numeric": ["<=", 0]}], [0], [0.1]),
    ([{"numeric": [">", 0]}], [0.1], [0]),
    ([{"numeric": [">=", 0]}], [0], [-1]),
    ([{"numeric": [">", 0, "<=", 5]}], [5, [9, 1]], [0, 6]),
    ([{"cidr": "10.0.0.0/24"}], ["10.0.0.255"], ["10.0.1.0", "ten"]),
    ([{"cidr": "2001:db8::/32"}], ["2001:db8::1"], ["2001:db9::1", "10.0.0.1"]),
    ([{"exists": True}], ["x", 0], [ABSENT, [None]]),
    ([{"exists": False}], [ABSENT], ["x"]),
    (["red", {"numeric": [">", 5]}], ["red", 6], ["blue", 5]),
]


def attribute(value):
    if isinstance(value, str):
        return string(value)
    return string(json.dumps(value), "String.Array" if isinstance(value, list) else "Number")


@pytest.fixture(scope="module", params=["MessageAttributes", "MessageBody"])
def selected(request, sns, sqs):
    """Publishes documents in this scope alone, and returns those that a policy lets through."""
    topic = SnsTopic.create(sns, sqs)
    queue = topic.queue(FilterPolicyScope=request.param)

    def entry(number, document):
        if request.param == "MessageBody":
            return {"Id": str(number), "Message": json.dumps(document)}
        attributes = {name: attribute(value) for name, value in document.items()}
        return {"Id": str(number), "Message": "text", "MessageAttributes": attributes}

    def select(policy, documents):
        queue.subscription.set("FilterPolicy", json.dumps(policy))
        batch = [entry(*each) for each in enumerate(documents)]
        replies = topic.publish_batch(PublishBatchRequestEntries=batch)["Successful"]
        sent = {reply["MessageId"]: documents[int(reply["Id"])] for reply in replies}
        received = queue.bodies()
        queue.purge_queue()
        return [sent[json.loads(body)["MessageId"]] for body in received]

    return select


@pytest.mark.parametrize(("conditions", "matching", "others"), OPERATORS, ids=lambda _: "")
def test_operator(selected, conditions, matching, others):
    documents = [{"other": "x"} | ({} if v is ABSENT else {"key": v}) for v in matching + others]
    assert selected({"key": conditions}, documents) == documents[: len(matching)]


def test_all_keys_must_match_and_any_alternative(selected):
    policy = {"a": [1], "$or": [{"b": [1]}, {"c": [1], "d": [1]}]}
    documents = [dict.fromkeys(keys, 1) for keys in ("ab", "acd", "a", "ac", "bcd")]
    assert selected(policy, documents) == documents[:2]


def test_a_body_policy_nests_and_needs_a_json_object(topic):
    policy = json.dumps({"order": {"lines": {"sku": ["a"]}}})
    queue = topic.queue(raw=True, FilterPolicy=policy, FilterPolicyScope="MessageBody")
    matching = ['{"order": {"lines": [{"sku": "b"}, {"sku": "a"}]}}', '{"order.lines.sku": "a"}']
    for body in (*matching, '{"sku": "a"}', "[]", "not JSON"):
        topic.send(body, MessageAttributes={"sku": string("a")})
    assert queue.bodies() == matching


def test_a_body_policy_reads_the_text_for_sqs(topic):
    queue = topic.queue(raw=True, FilterPolicy='{"a": [1]}', FilterPolicyScope="MessageBody")
    for default, for_sqs in (("text", '{"a": 1}'), ('{"a": 1}', '{"a": 2}')):
        topic.send(json.dumps({"default": default, "sqs": for_sqs}), MessageStructure="json")
    assert queue.bodies() == ['{"a": 1}']


def test_a_binary_attribute_is_ignored(topic):
    queue = topic.queue(FilterPolicy='{"a": [{"exists": true}]}')
    topic.send(MessageAttributes={"a": {"DataType": "Binary", "BinaryValue": b"x"}})
    assert queue.bodies() == []


@pytest.mark.parametrize(
    ("policy", "saying"),
    [
        ({"a": "bare"}, "must be an object or an array"),
        ({"a": []}, "Empty arrays are not allowed"),
        ({"a": [{"near": 1}]}, "Unrecognized match type near"),
        ({"a": [{"numeric": [">", 5, "<", 1]}]}, "Bottom must be less than top"),
        ({key: [1] for key in "abcdef"}, "more than 5 keys"),
        ({key: list(range(13)) for key in "ab"}, "too complex"),
    ],
)
def test_a_bad_policy_leaves_the_old_one(topic, policy, saying):
    subscription = topic.queue(FilterPolicy='{"a": [1]}').subscription
    with refused("InvalidParameter", saying) as caught:
        subscription.set("FilterPolicy", json.dumps(policy))
    assert caught.value.response["Error"]["Message"].startswith("Invalid parameter: FilterPolicy: ")
    assert subscription.attributes()["FilterPolicy"] == '{"a": [1]}'
