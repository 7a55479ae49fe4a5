"""What somebody on call looks for and does in the console, in Chromium."""

import asyncio
import json

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from playwright.sync_api import expect

import queue_runtime as qr
from queue_runtime_broker.core.decisions import receiving, sessions
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.console.frontend import ConsoleFrontend
from tests.broker.frontends.console.test_removal import kill, texts
from tests.broker.frontends.servicebus.test_entity_keys import OWN, SPARE, rule
from tests.support.browser import sign_in
from tests.support.native import ADMIN, unique
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import admin_of, connection_string
from tests.support.sns_frontend import SnsTopic, redrive_policy, sns_client
from tests.support.sqs_frontend import SqsQueue, eventually, sqs_client, string

TRACE = 'Traceback (most recent call last):\n  File "pay.py", line 7\nKeyError: amount'


@pytest.fixture(scope="module")
def sqs(server):
    return sqs_client(server.url, ADMIN)


def visit(page, queue, path=""):
    page.goto(f"/console/queues/{queue.name}/{path}")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd, dt:has(:text-is('{name}')) + dd")


def titles(page):
    return page.locator("td.title bdi")


def halt(queue, session_id):
    ids = [f"{session_id}-paid", f"{session_id}-shipped"]
    queue.send_batch(qr.Message(each, message_id=each, session_id=session_id) for each in ids)
    with queue.accept_session(session_id) as session:
        session.dead_letter(session.receive()[0], "CardDeclined", TRACE)


def test_a_queue_is_purged_and_deleted(page, client):
    client.create_queue(definition := qr.QueueDefinition(unique()))
    client.queue(definition.name).send_batch(["a", "b"])
    visit(page, definition, "settings")
    press(page, "Purge messages")
    press(page, "Purge")
    expect(page.get_by_role("status")).to_have_text("Purged 2 messages.")
    follow(page, "Settings")
    press(page, "Delete queue")
    press(page, "Delete")
    expect(page.get_by_role("status")).to_have_text("It is deleted.")
    assert definition not in client.list_queues()


def test_a_halted_session_is_followed_to_its_dead_letter_and_set_going(page, make_queue):
    queue = make_queue(sessions=True)
    visit(page, queue, "settings")
    page.get_by_label("Halt sessions").check()
    press(page, "Save changes")
    expect(page.get_by_role("status")).to_have_text("The settings are saved.")
    halt(queue, "o1")
    queue.send(qr.Message("", session_id="o2"))
    page.goto(f"/?q={queue.name}")
    follow(page, "1 halted")
    expect(titles(page)).to_have_text(["o1"])
    follow(page, "Halted at #1")
    assert page.locator("#why").inner_text() == f"CardDeclined\n{TRACE}"
    expect(page.locator("main")).to_contain_text("This dead letter halts its session")
    press(page, "Redrive")
    expect(page.get_by_role("status")).to_contain_text("Moved 1")
    assert queue.stats().halted_sessions == 0


def test_a_dead_letter_shows_why_its_last_delivery_failed(page, make_queue):
    queue = make_queue(max_delivery_count=1)
    queue.send(qr.Message("", message_id="m"))
    queue.abandon(queue.receive()[0], reason="KeyError: amount")
    visit(page, queue, "dead-letters")
    expect(page.get_by_role("table", name="Dead letters")).to_contain_text("KeyError: amount")
    follow(page, "m")
    expect(page.locator("#why")).to_contain_text("KeyError: amount")
    expect(page.get_by_role("listitem").filter(has_text="Abandoned")).to_contain_text("KeyError")


def test_a_message_and_a_session_are_erased(page, make_queue):
    queue = make_queue(sessions=True)
    ids = [("one\nline", "ann"), ("two", "bob"), ("three", "bob"), ("four", "cy"), ("five", "di")]
    queue.send_batch(qr.Message(f"private {i}", message_id=i, session_id=s) for i, s in ids)
    visit(page, queue, "message?sequence=1")
    press(page, "Erase")
    expect(page.get_by_role("heading", name="Erase every message")).to_be_visible()
    assert queue.stats().active == 5
    press(page, "Erase")
    expect(page.get_by_role("status")).to_have_text("Erased 1 message, copies included.")
    visit(page, queue, "message?sequence=1")
    expect(page.get_by_role("listitem").last).to_contain_text("Erased by console:admin")
    assert "private" not in page.content()

    visit(page, queue, "sessions")
    follow(page, "bob")
    press(page, "Erase session")
    press(page, "Erase")
    expect(page.get_by_role("status")).to_contain_text("Erased 2 messages")
    follow(page, "Settings")
    page.get_by_label("Id to erase").fill("cy")
    press(page, "Erase session")
    press(page, "Erase")
    expect(page.get_by_role("status")).to_contain_text("Erased 1 message")
    assert texts(queue) == ["private five"]


def test_an_sqs_message_is_shown_as_sent_and_its_group_as_in_flight(page, sqs):
    queue = SqsQueue.create(sqs, fifo=True)
    queue.send(
        group="g",
        MessageDeduplicationId="once-7",
        MessageAttributes={"zip": string("00501", "Number.zip")},
        MessageSystemAttributes={"AWSTraceHeader": string("Root=1-abc")},
    )
    visit(page, queue, "message?sequence=1")
    expect(fact(page, "zip")).to_have_text("00501 Number.zip Receivers get 501")
    expect(fact(page, "Deduplication id")).to_have_text("once-7")
    expect(fact(page, "Trace header")).to_have_text("Root=1-abc")
    visit(page, queue, "sessions")
    expect(page.locator("tbody")).to_contain_text("Free")
    assert queue.receive()[0]["MessageAttributes"]["zip"]["StringValue"] == "501"
    page.reload()
    expect(page.locator("tbody .badge")).to_have_text("In flight")


def test_an_azure_message_is_shown_as_sent_and_its_queues_keys_are_not(page, server):
    queue = qr.QueueDefinition(unique())
    with admin_of(server, ADMIN) as admin:
        admin.create_queue(queue.name, authorization_rules=[rule("Send")])
    message = ServiceBusMessage(
        "x", to="billing", partition_key="p7", application_properties={"n": 1.5}
    )
    with (
        ServiceBusClient.from_connection_string(connection_string(server, ADMIN)) as azure,
        azure.get_queue_sender(queue.name) as sender,
    ):
        sender.send_messages(message)
    for path in ("", "settings", "messages", "send", "dead-letters", "message?sequence=1"):
        visit(page, queue, path)
        assert OWN.secret not in page.content() and SPARE.secret not in page.content(), path
        if path == "settings":
            expect(page.locator("section code")).to_have_text(OWN.name)
    expect(fact(page, "To")).to_have_text("billing")
    expect(fact(page, "Partition key")).to_have_text("p7")
    expect(fact(page, "n")).to_have_text("1.5 double")


def test_related_queues_are_links_and_a_moved_message_is_found_by_its_new_id(page, sqs):
    queue, dead = SqsQueue.create(sqs), SqsQueue.create(sqs)
    queue.redrive_to(dead)
    first_id = queue.send("moved")["MessageId"]
    for _ in range(2):
        queue.receive(VisibilityTimeout=0)
    visit(page, queue)
    follow(page, dead.name)
    expect(page.get_by_text("Gets dead letters from")).to_contain_text(queue.name)
    follow(page, first_id)
    expect(fact(page, "Forwarded from").get_by_role("link")).to_have_text([queue.name, "#1"])
    follow(page, "#1")
    expect(page.get_by_role("list", name="Timeline").get_by_role("link")).to_have_text(dead.name)

    sqs.start_message_move_task(SourceArn=dead.arn)
    new_id = eventually(queue.receive)[0]["MessageId"]
    assert new_id != first_id
    page.get_by_label("Message id").fill(new_id)
    page.keyboard.press("Enter")
    expect(fact(page, "MessageId")).to_have_text(new_id)


def test_an_sns_subscription_is_shown_in_the_terms_of_sns(page, server, sqs):
    topic, dead = SnsTopic.create(sns_client(server.url, ADMIN), sqs), SqsQueue.create(sqs)
    queue = topic.queue(raw=True, FilterPolicy='{"zip":[501]}', RedrivePolicy=redrive_policy(dead))
    topic.send(MessageAttributes={"zip": string("00501", "Number")})
    page.goto(f"/console/topics/{topic.name}")
    expect(page.get_by_role("rowheader")).to_have_text(f"{queue.name} SNS, raw")
    follow(page, f"Rules of {queue.name}")
    expect(fact(page, "ARN")).to_have_text(queue.subscription.arn)
    expect(fact(page, "Filter policy")).to_have_text('{"zip":[501]}')
    expect(fact(page, "Dead-letter queue").get_by_role("link")).to_have_text(dead.name)
    page.goto(f"/console/topics/{topic.name}/message?sequence=1")
    expect(fact(page, "zip")).to_contain_text("00501 Number")
    follow(page, f"{queue.name} #1")
    expect(fact(page, "zip")).to_contain_text("00501 Number")


def test_rare_and_long_reasons_are_acted_on_apart(page, make_queue):
    queue, start = make_queue(), "x" * 128
    kill(queue, [start + "a", start + "b", *map(str, range(252)), "late", "late", "unrelated"])
    visit(page, queue, "dead-letters")
    follow(page, "Other reasons")
    follow(page, "late")
    press(page, "Redrive all with this reason")
    press(page, "Redrive")
    expect(page.get_by_role("status")).to_contain_text("Moved 2")
    follow(page, start + "b")
    press(page, "Delete all with this reason")
    press(page, "Delete")
    expect(page.get_by_role("status")).to_have_text("Deleted 1 dead letter.")
    assert (texts(queue), texts(queue.dead_letters)[:2]) == (["late"] * 2, [start + "a", "0"])


def test_a_delete_asks_again_if_its_group_has_changed(page, make_queue):
    queue = make_queue()
    queue.send("older")
    (older,) = queue.receive()
    kill(queue, ["Bad"])
    visit(page, queue, "dead-letters")
    press(page, "Delete: Bad")
    expect(page.get_by_role("heading", name="Delete 1 dead letter?")).to_be_visible()
    queue.dead_letter(older, "Bad")
    press(page, "Delete")
    expect(page.get_by_role("heading", name="Delete 2 dead letters?")).to_be_visible()
    assert queue.stats().dead_lettered == 2


def test_filter_page_and_ticks_outlast_an_action_and_locked_ones_stay(page, make_queue):
    queue = make_queue(lock_duration=300)
    kill(queue, ["Bad"] * 53 + ["Other"])
    queue.dead_letters.receive(51)
    visit(page, queue, "dead-letters?reason=Bad")
    follow(page, "Next")
    follow(page, "Next")
    boxes, ticked = page.locator("[name=sequence]"), page.locator("[name=sequence]:checked")
    expect(boxes).to_have_count(3)
    expect(page.locator("td .badge")).to_have_text(["Locked"])
    boxes.nth(0).check()
    boxes.nth(1).check()
    press(page, "Delete selected")
    follow(page, "Cancel")
    expect(ticked).to_have_count(2)
    press(page, "Delete: Other")
    press(page, "Delete")
    expect(page.get_by_role("status")).to_have_text("Deleted 1 dead letter.")
    assert (boxes.count(), ticked.count()) == (3, 2)
    press(page, "Redrive selected")
    expect(page.get_by_role("alert")).to_contain_text("Did not move 1 dead letter")
    assert (boxes.count(), ticked.get_attribute("value")) == (2, "51")
    press(page, "Redrive selected")
    expect(page.get_by_role("status")).to_have_count(0)
    follow(page, "Previous")
    expect(boxes.first).to_have_attribute("value", "26")


def test_a_double_click_submits_once(page, client, monkeypatch):
    posts, handle = [], ConsoleFrontend.handle

    async def answer_slowly(self, request):
        response = await handle(self, request)
        if request.method == "POST":
            posts.append(response.status)
            await asyncio.sleep(0.3)
        return response

    monkeypatch.setattr(ConsoleFrontend, "handle", answer_slowly)
    # Playwright's own clicks wait for the page that the first one loads.
    twice = "button => { button.click(); setTimeout(() => button.click(), 100) }"
    page.goto(f"/console/new?name={unique()}")
    page.get_by_role("button", name="Create queue").evaluate(twice)
    expect(page.get_by_role("status")).to_have_text("The queue is ready.")
    follow(page, "Settings")
    press(page, "Delete queue")
    page.get_by_role("button", name="Delete", exact=True).evaluate(twice)
    expect(page.get_by_role("status")).to_have_text("It is deleted.")
    assert posts == [303, 200, 303]


def test_messages_are_filtered_by_state_and_paged_both_ways(page, make_queue, monkeypatch):
    monkeypatch.setattr(receiving, "_SEARCHED_FOR_STATUS", 7)
    queue, ids = make_queue(), [f"m{n}" for n in range(52)]
    queue.send_batch(qr.Message("", message_id=each) for each in ids)
    *others, last = queue.receive(52)
    queue.defer(last)
    page.goto(f"/?q={queue.name}")
    expect(page.locator("[data-label=Deferred]")).to_have_text("1")
    visit(page, queue, "messages")
    follow(page, "Deferred 1")
    expect(titles(page)).to_have_text(["m51"])
    follow(page, "Locked 51")
    follow(page, "Next")
    follow(page, "Next")
    expect(titles(page)).to_have_text(["m50"])
    queue.complete(others[-1])
    page.reload()
    expect(page.get_by_role("heading", name="Nothing is left on this page")).to_be_visible()
    follow(page, "Previous")
    expect(titles(page)).to_have_text(ids[25:50])
    follow(page, "Previous")
    expect(titles(page)).to_have_text(ids[:25])


def test_sessions_are_sorted_and_searched(page, make_queue, monkeypatch):
    monkeypatch.setattr(sessions, "_SEARCH_STEPS", 7)
    queue, ids = make_queue(sessions=True), [f"S{n:02}" for n in range(30)]
    queue.send_batch(qr.Message("", session_id=each) for each in [*reversed(ids), "S17"])
    visit(page, queue, "sessions")
    follow(page, "Next")
    expect(titles(page)).to_have_text(ids[25:])
    follow(page, "Previous")
    expect(titles(page)).to_have_text(ids[:25])
    follow(page, "Most messages")
    expect(titles(page).first).to_have_text("S17")
    follow(page, "Oldest message")
    page.get_by_label("Filter by session id").fill("s1")
    page.keyboard.press("Enter")
    expect(titles(page)).to_have_text(ids[19:9:-1])


def test_large_json_is_indented(page, make_queue):
    queue, rows = make_queue(), [{"n": n, "tags": [], "text": 'a"{,'} for n in range(3000)]
    queue.send_batch([json.dumps(rows[:300]), json.dumps(rows)])
    visit(page, queue, "message?sequence=1")
    assert page.locator("#body").text_content() == json.dumps(rows[:300], indent=2)
    visit(page, queue, "message?sequence=2")
    assert page.locator("#body").text_content()[:90_000] == json.dumps(rows, indent=2)[:90_000]
    expect(page.get_by_text("This is only the start")).to_be_visible()


@pytest.mark.parametrize(
    ("path", "label", "value", "words"),
    [
        ("settings", "Total size", "0", "“Total size” must be from 1"),
        ("settings", "Lock duration", "ttl", "“Lock duration”: 'ttl' is not a duration"),
        ("send", "Time to live", "soon", "'soon' is not a duration"),
        ("send", "Message id", "x" * 2000, "“Message id” has 2,000 characters"),
    ],
    ids=range(4),
)
def test_a_refusal_marks_its_field_and_uses_its_label(page, make_queue, path, label, value, words):
    visit(page, make_queue(), path)
    field = page.locator("form.card").get_by_label(label)
    field.fill(value)
    field.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text(words)
    expect(field).to_have_attribute("aria-invalid", "true")
    expect(field).to_be_focused()
    expect(field).to_have_value(value)


def test_a_form_outlasts_its_sign_in_and_is_not_sent_unasked(page, make_queue):
    queue = make_queue()
    visit(page, queue, "send")
    page.get_by_label("Body").fill("\nline é\nline 2")
    page.get_by_label("Subject").fill("kept")
    page.context.clear_cookies()
    press(page, "Send message")
    sign_in(page, Key(ADMIN.name, "wrong"))
    expect(page.get_by_role("alert")).to_be_visible()
    sign_in(page, ADMIN)
    expect(page.get_by_label("Subject")).to_have_value("kept")
    assert queue.stats().active == 0
    press(page, "Send message")
    expect(page.get_by_role("status")).to_have_text("The message is sent.")
    assert texts(queue) == ["\nline é\nline 2"]


def test_connect_on_an_empty_broker_leads_to_a_snippet_that_runs(browser):
    with ServerThread(keys=[ADMIN]) as server, browser.new_page(base_url=server.url) as page:
        page.goto("/")
        sign_in(page, ADMIN)
        follow(page, "Connect an application")
        expect(page.get_by_role("status")).to_contain_text("These snippets fail until")
        follow(page, "Create it")
        page.get_by_label("Name", exact=True).fill("mail")
        press(page, "Create queue")
        follow(page, "Queues")
        follow(page, "Connect")
        assert "/" in ADMIN.secret
        exec(page.locator("#python").text_content().replace("SECRET", ADMIN.secret), {})
        page.goto("/console/queues/mail/messages")
        expect(page.locator("tbody")).to_contain_text("hello")


def test_what_the_configuration_sets_cannot_be_saved(browser):
    config = {
        "queues": {"own": {}},
        "sqs": {"queues": {"partly": {"visibility_timeout": 9}}},
        "servicebus": {"queues": {"azure": {}}},
        "topics": {"t": {"subscriptions": {"s": {"rules": {"r": {"filter": "n > 1"}}}}}},
    }
    with ServerThread(config=config) as server, browser.new_page(base_url=server.url) as page:
        for path in ("queues/own", "queues/azure", "topics/t", "queues/t%2Fsubscriptions%2Fs"):
            page.goto(f"/console/{path}/settings")
            expect(page.get_by_text("The configuration sets these")).to_be_visible()
            expect(page.get_by_role("button", name="Save changes")).to_have_count(0)
        page.goto("/console/topics/t/rules?subscription=s")
        expect(page.get_by_text("Set by the configuration")).to_be_visible()

        page.goto("/console/queues/partly/settings")
        expect(page.get_by_label("Lock duration")).to_be_disabled()
        page.get_by_label("Most messages").fill("77")
        press(page, "Save changes")
        expect(page.get_by_role("status")).to_have_text("The settings are saved.")
        stale = {"lock_duration": "5s", "was_lock_duration": "9s"}
        reply = page.request.post(page.url, form=stale, headers={"Origin": server.url})
        assert (reply.status, "is set in [sqs.queues]" in reply.text()) == (400, True)
        stored = server.run(server.context.engine.find_queue("partly")).settings
        assert (stored.max_messages, stored.lock_ms) == (77, 9000)


_HIDDEN = """() => [...document.querySelectorAll("a:not(.skip), button, input, th, td")]
    .filter((each) => {
        const box = each.getBoundingClientRect();
        const isCut = each.matches(".id, .name, th") && each.scrollWidth > each.clientWidth + 1;
        return box.width && (box.right > innerWidth || box.left < 0 || isCut);
    })
    .map((each) => each.outerHTML.slice(0, 200))"""


@pytest.mark.parametrize("width", [360, 1280])
def test_nothing_is_cut_off_or_off_screen(page, make_queue, request, width):
    queue = make_queue("long" * 25, sessions=True, halt_sessions=True)
    halt(queue, "customer" * 10)
    size = page.viewport_size
    request.addfinalizer(lambda: page.set_viewport_size(size))
    page.set_viewport_size({"width": width, "height": 740})
    paths = ["", "messages", "sessions", "dead-letters?reason=CardDeclined", "message?sequence=1"]
    for path in [*paths, "send", "settings"]:
        visit(page, queue, path)
        assert page.evaluate(_HIDDEN) == [], path
    for path in ("/", "/console/topics", "/console/connect"):
        page.goto(path)
        assert page.evaluate(_HIDDEN) == [], path


def test_the_depth_chart_is_flat_when_queues_are_loaded_after_a_restart(browser, tmp_path):
    database = f"sqlite:///{tmp_path}/queues.db"
    with qr.sync.connect(database) as client:
        for name in ("busy", "idle"):
            client.create_queue(qr.QueueDefinition(name))
            client.queue(name).send_batch(["x"] * 10)
    with ServerThread(database=database) as server, browser.new_page(base_url=server.url) as page:
        for path in ("/console/queues/busy", "/"):
            page.goto(path)
            server.run(server.server.frontends["console"].monitor.sample())
        page.reload()
        points = page.locator(".chart .depth polyline").get_attribute("points").split()
        assert len(points) > 1 and len({point.split(",")[1] for point in points}) == 1
        expect(page.locator(".legend .depth b")).to_have_text("20")
