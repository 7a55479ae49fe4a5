import math

import pytest

from queue_runtime.errors import Unauthorized
from queue_runtime_broker.frontends.amqp import frames
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.common.access import Access, Key
from queue_runtime_broker.frontends.servicebus import tokens
from tests.support.amqp import RawClient, Refused, message, sas
from tests.support.servicebus_frontend import ADMIN, LISTENER, SENDER, TEAM, new_queue

UNAUTHORIZED = "amqp:unauthorized-access"


@pytest.fixture
def raw(keyed):
    with RawClient(keyed.port) as client:
        yield client


def test_bad_tokens_prove_nothing(keyed, raw):
    queue, good = new_queue(keyed), sas(ADMIN)
    for token in [
        sas(Key("admin", "wrong")),
        sas(Key("anonymous", "anonymous")),
        sas(ADMIN, lasts=-1),
        sas(ADMIN, f"sb://host/{queue[:-1]}"),
        good.replace("&se=", "&se=9"),
        good.replace("&se=", "&se=²"),
        good.replace("&sig=", "&other="),
        "eyJhbGciOi.a.b",
    ]:
        assert raw.put_token(token, f"sb://host/{queue}") == 401
    for address in (queue, "missing", f"{queue}/$management"):
        with pytest.raises(Refused, match=UNAUTHORIZED):
            raw.sender(address)


def test_a_token_reaches_only_the_paths_under_its_resource(keyed, raw):
    queue, other = new_queue(keyed), new_queue(keyed)
    dead = f"sb://host/{queue}/$DeadLetterQueue"
    assert raw.put_token(sas(ADMIN, dead.upper()), dead) == 202
    raw.receiver(dead)
    for address in (queue, other):
        with pytest.raises(Refused, match=UNAUTHORIZED):
            raw.receiver(address)


@pytest.mark.parametrize(
    ("key", "sends", "listens"), [(SENDER, True, False), (LISTENER, False, True)]
)
def test_rights_hold_on_links_and_on_each_management_operation(keyed, raw, key, sends, listens):
    queue = new_queue(keyed)
    raw.put_token(sas(key))
    for allowed, attempt in [
        (sends, lambda: raw.sender(queue)),
        (sends, lambda: raw.manage(queue, "schedule-message", messages=[{"message": message()}])),
        (listens, lambda: raw.receiver(queue)),
        (
            listens,
            lambda: raw.manage(queue, "peek-message", from_sequence_number=0, message_count=1),
        ),
    ]:
        if allowed:
            attempt()
        else:
            with pytest.raises(Refused, match=UNAUTHORIZED):
                attempt()


def test_a_key_for_some_queues_is_judged_by_the_real_name(keyed, raw):
    raw.put_token(sas(TEAM))
    raw.sender(new_queue(keyed, "team").upper())
    for address in (new_queue(keyed, "TEAM").lower(), new_queue(keyed), "missing"):
        with pytest.raises(Refused, match=UNAUTHORIZED):
            raw.sender(address)


def test_a_link_ends_with_its_token_unless_a_newer_one_was_put(keyed, raw):
    renewed, lapsed = new_queue(keyed), new_queue(keyed)
    lasts = 2
    while True:
        try:
            for queue in (renewed, lapsed):
                raw.put_token(sas(ADMIN, queue, lasts), queue)
            kept = raw.sender(renewed)
            raw.put_token(sas(ADMIN, renewed), renewed)
            lost = raw.receiver(lapsed)
            break
        except Refused:
            lasts *= 2  # the machine is too busy to attach in that time
    assert raw.expect(p.Detach, handle=lost).error.condition == UNAUTHORIZED
    raw.send(kept, message())


def test_expired_tokens_make_room_for_new_ones(monkeypatch):
    monkeypatch.setattr(tokens, "MAX_CLAIMS", 2)
    claims = tokens.Claims(Access([ADMIN]))
    for scope, expires_at in [("old", 1), ("a", math.inf), ("b", math.inf)]:
        claims.add(tokens.Claim(ADMIN, scope, expires_at))
    assert all(claims.for_path(path) for path in "ab")
    with pytest.raises(Unauthorized, match="may hold 2 tokens"):
        claims.add(tokens.Claim(ADMIN, "c"))


@pytest.mark.parametrize("secret", [ADMIN.secret, "wrong"])
def test_sasl_plain_takes_a_key(keyed, secret):
    with RawClient(keyed.port, greet=False) as raw:
        raw.socket.sendall(frames.SASL_HEADER)
        raw.write(p.SaslInit("PLAIN", f"\0admin\0{secret}".encode()), kind=frames.SASL_FRAME)
        raw.read_header()
        if secret == "wrong":
            assert raw.expect(p.SaslOutcome).code == p.SASL_REFUSED
        else:
            raw.expect(p.SaslOutcome, code=p.SASL_OK)
            raw.greet()
            raw.send(raw.sender(new_queue(keyed)), message())
