import pytest

from queue_runtime.errors import InvalidArgument, Unauthorized
from queue_runtime_broker.frontends.common.access import ANYONE, Access, Forbidden, Key, Right
from tests.support.native import ADMIN, KEYS, SENDER, TEAM, basic


@pytest.mark.parametrize(
    ("pattern", "covered", "others"),
    [
        ("orders", ["orders", "orders.fifo"], ["orders2", "Orders", "a/orders"]),
        ("team-*", ["team-", "team-a/b"], ["team", "my-team-a"]),
        ("*-dlq", ["a-dlq", "a-dlq.fifo"], ["a-dlq2"]),
        ("a*b*a", ["aba", "a-b-a"], ["a", "aa", "ab"]),
        ("a.b", ["a.b"], ["aXb"]),
        (
            "events",
            ["topic:events", "topic:events.fifo", "events/subscriptions/billing"],
            ["topic:events2", "events2/subscriptions/billing", "events/subscriptions/a/b"],
        ),
        ("*-prod", ["topic:a-prod", "a-prod/subscriptions/b"], ["topic:a", "a/subscriptions/b"]),
        ("topic*", ["topic:topical"], ["topic:events"]),
        (
            "events/subscriptions/billing",
            ["events/subscriptions/billing"],
            ["topic:events", "events/subscriptions/audit"],
        ),
        ("*a" * 40 + "b", ["a" * 40 + "b"], ["a" * 260]),
    ],
)
def test_patterns(pattern, covered, others):
    key = Key("k", "s", ["send"], [pattern])
    assert [name for name in covered + others if key.allows(Right.SEND, name)] == covered


def test_manage_includes_the_other_rights_and_they_include_nothing():
    assert ADMIN.rights == set(Right)
    with pytest.raises(Forbidden, match="'sender' lacks the listen right on queue 'q'"):
        SENDER.require(Right.LISTEN, "q")


def test_a_refusal_calls_a_topic_by_its_plain_name():
    with pytest.raises(Forbidden, match=r"lacks the manage right on topic 'events'$"):
        SENDER.require(Right.MANAGE, "topic:events")


def test_a_key_for_some_queues_has_no_right_on_the_whole_broker():
    assert not TEAM.allows(Right.MANAGE, None)
    assert not Key("k", "s", queues=[]).covers("q")


@pytest.mark.parametrize(
    "header",
    [
        None,
        "",
        "Bearer x",
        "Basic",
        "Basic é",
        "Basic /w==",
        basic(Key("admin", "x")),
        basic(ANYONE),
    ],
)
def test_bad_credentials_are_refused(header):
    with pytest.raises(Unauthorized):
        Access(KEYS).authenticate_basic(header)
    assert Access().authenticate_basic(header) is ANYONE


def test_good_credentials_give_their_key():
    assert Access(KEYS).authenticate_basic(basic(ADMIN)) is ADMIN


def test_secrets_stay_out_of_reprs_and_errors():
    assert ADMIN.secret not in repr(ADMIN)
    with pytest.raises(InvalidArgument) as caught:
        Key("k", "hunter2;")
    assert "hunter2" not in str(caught.value)
