"""On each route between the broker, Azure and SQS, every difference must have been in the plan.

The messages are sent with the source's own SDK, a plain consumer runs at the target, and the first
run is killed half-way. MIGRATION_EXAMPLES=50 tries that many sets of messages on each route.
"""

import asyncio
import contextlib
import itertools
import os
import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import queue_runtime as qr
from queue_runtime import migration
from tests.support.cli import qrt, start_qrt
from tests.support.migration import unique
from tests.support.moto import bare_client
from tests.support.plain_programs import NUMBER, AzureProgram, BrokerProgram, SqsProgram
from tests.support.servicebus_frontend import eventually

EXAMPLES = int(os.environ.get("MIGRATION_EXAMPLES", 2))
PROGRAMS = {"broker": BrokerProgram, "azure": AzureProgram, "moto": SqsProgram}
FATES = {-1: "dead", -2: "dead", -3: "deferred"}
"""By their numbers, the messages that no consumer may be given."""


def program(places, kind, at):
    place = places.endpoint(at) if kind == "moto" else places.server(at)
    return contextlib.closing(PROGRAMS[kind](place))


@contextlib.contextmanager
def consuming(consumer, name, sessions):
    handled, stop = [], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(consumer.consume, name, sessions, handled.append, stop)
        try:
            yield handled, lambda: running.done() and running.result()
        finally:
            stop.set()
        running.result()


def number_of(reading):
    return int(reading[NUMBER])


def create_targets(places, old, new, name):
    """A run that is stopped before it starts only creates the queues."""

    async def run():
        (stop := asyncio.Event()).set()
        async with qr.connect(places.url(old)) as source, qr.connect(places.url(new)) as target:
            await migration.migrate(source, target, [name], accept_losses=True, stop=stop)

    asyncio.run(run())


def assert_was_planned(plan, kind, parts, count):
    findings = [finding for finding in plan["findings"] if finding["topic"] == kind]
    assert findings, f"the plan says nothing of {kind}: {parts}"
    surveyed = [f["text"] for f in findings if f["level"] == "loss"]
    if kind == "ids" or not surveyed:
        # SQS cannot be peeked, so its plan says what would be lost if a message had it.
        assert kind == "ids" or [f["level"] for f in findings] == ["unknown"]
        return
    (text,) = surveyed
    named = re.search(r"will not see (.*) as before", text)[1]
    assert [part for part in parts if not re.search(rf"\b{re.escape(part)}\b", named)] == []
    promised = re.search(r": (\d+) messages, such as", text)
    assert count <= (int(promised[1]) if promised else 1)


def set_aside(places, new, plans):
    """The numbers of the messages that are dead letters or deferred, wherever the plan put them."""
    main, *others = plans
    names = [
        main["dead_letters_go_to"],
        main["deferred_go_to"],
        *(p["target"]["name"] for p in others),
    ]
    found = set()
    with qr.sync.connect(places.url(new)) as client:
        queue = client.queue(main["target"]["name"])
        if new == "moto":
            sqs = bare_client(places.endpoint(new))
            for url in sqs.list_queues(QueueNamePrefix=f"{queue.name}-")["QueueUrls"]:
                assert "-dlq" in url or any(name and name in url for name in names)
                reply = sqs.receive_message(
                    QueueUrl=url,
                    MaxNumberOfMessages=10,
                    AttributeNames=["All"],
                    MessageAttributeNames=["All"],
                )
                found |= {number_of(SqsProgram.read(each)) for each in reply.get("Messages", ())}
            return found
        for each in (queue, queue.dead_letters, *map(client.queue, filter(None, names))):
            with contextlib.suppress(qr.QueueNotFound):
                found |= {message.properties["n"] for message in each.peek(100)}
    return {number for number in found if number < 0}


@pytest.mark.timeout(150 * EXAMPLES)
@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(PROGRAMS, 2)))
@settings(
    max_examples=EXAMPLES,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_every_difference_was_in_the_plan(places, old, new, data):
    name, sessions, kind = unique(), data.draw(st.booleans()), PROGRAMS[old]
    contents = data.draw(st.lists(kind.contents, min_size=4, max_size=8))
    # Hypothesis starts with the simplest example, which these make worth its time.
    contents += () if data.draw(st.booleans()) else kind.corners
    session_ids = ["a", "b"] if sessions else [None]
    with program(places, old, old) as producer:
        producer.create(name, sessions)
        for number, fate in FATES.items():
            producer.send(name, number, session_ids[0], contents[number], fate)
        for number, content in enumerate(contents):
            producer.send(name, number, session_ids[number % len(session_ids)], content)
        readings = producer.waiting(name, session_ids) if old == "azure" else producer.waiting(name)
    before = {number_of(reading): reading for reading in readings}
    assert sorted(before) == list(range(len(contents)))

    route = "migrate", "--from", places.url(old), "--to", places.url(new), name
    plans = qrt(*route, "--dry-run", "--json").json
    # Accepting only what the plan names also shows that the run finds no other loss.
    kinds = {f["topic"] for plan in plans for f in plan["findings"] if f["level"] != "note"}
    route += tuple(f"--accept-loss={kind}" for kind in kinds)
    create_targets(places, old, new, name)
    # On the broker, the programs go on with the SDK that they had.
    with (
        program(places, old if new == "broker" else new, new) as consumer,
        consuming(consumer, name, sessions) as (handled, check_consumer),
    ):
        with start_qrt(*route, "--follow", "--rate", 8) as tool:
            try:
                eventually(
                    lambda: check_consumer() or tool.poll() or len(handled) >= len(before) // 2
                )
            finally:
                tool.kill()
            assert tool.wait() == -9, tool.stderr.read()
        qrt(*route)
        eventually(lambda: check_consumer() or set(map(number_of, handled)) >= before.keys())
        assert set_aside(places, new, plans) == FATES.keys()

    numbers = list(map(number_of, handled))
    assert set(numbers) == before.keys()
    if len(numbers) > len(before):
        assert "repeats" in {finding["topic"] for finding in plans[0]["findings"]}
    for remainder in (0, 1) if sessions else ():
        order = [number for number in dict.fromkeys(numbers) if number % 2 == remainder]
        assert order == sorted(order)
    parts, messages = defaultdict(set), defaultdict(set)
    for number, after in zip(numbers, handled, strict=True):
        for (kind, part), value in before[number].items():
            if after.get((kind, part), ...) != value:
                parts[kind].add(part)
                messages[kind].add(number)
        added = {
            part for kind, part in after.keys() - before[number].keys() if kind == "properties"
        }
        if added:
            assert added == {"queue-runtime"}
            assert any("`queue-runtime`" in finding["text"] for finding in plans[0]["findings"])
    if new == "broker":
        assert (parts, [plan["losses"] for plan in plans]) == ({}, [[]] * len(plans))
    for kind in parts:
        assert_was_planned(plans[0], kind, parts[kind], len(messages[kind]))
