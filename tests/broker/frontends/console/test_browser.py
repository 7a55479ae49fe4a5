"""The console as a person uses it, in Chromium."""

import re
from urllib.parse import quote

from playwright.sync_api import expect

import queue_runtime as qr
from tests.support.native import unique

MARKUP = "\"'></pre></textarea><img id=x src=x onerror=window.ran=1><script>window.ran=1</script>"


def test_a_poison_message_is_followed_to_its_timeline_and_redriven(page, make_queue):
    queue = make_queue("team/pay", max_delivery_count=2)
    queue.send(qr.Message('{"amount":"NaN"}', message_id="poison"))
    page.goto("/")
    expect(page.get_by_role("link", name=queue.name)).to_be_visible()
    for _ in range(2):
        queue.abandon(queue.receive()[0])

    page.get_by_role("link", name=f"1 dead letter in {queue.name}").click()  # with no reload
    page.get_by_role("link", name="MaxDeliveryCountExceeded").first.click()
    page.get_by_role("link", name="poison").click()
    steps = page.get_by_role("list", name="Timeline").locator("b")
    life = ["Sent", "Delivered", "Abandoned", "Delivered", "Abandoned", "Dead-lettered"]
    expect(steps).to_have_text(life)
    expect(page.locator("#body")).to_have_text('{ "amount": "NaN" }')

    page.get_by_role("button", name="Redrive").click()
    expect(page.get_by_role("status")).to_have_text("Moved 1 dead letter back to the queue.")
    expect(steps).to_have_text([*life, "Redriven"])
    expect(page.get_by_role("listitem").last).to_contain_text("by console:admin")
    assert [(m.message_id, m.delivery_count) for m in queue.receive()] == [("poison", 1)]


def test_a_topic_is_made_tried_published_to_and_followed_to_a_copy(page):
    name = unique()
    page.goto("/console/topics")
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_role("button", name="Create topic").dblclick()
    expect(page.get_by_role("status")).to_have_text("The topic is ready.")
    for subscription, kind in [("audit", "paid"), ("billing", MARKUP.replace("'", "''"))]:
        page.get_by_label("Name", exact=True).fill(subscription)
        page.get_by_label("SQL filter").fill(f"kind = '{kind}'")
        page.get_by_role("button", name="Create subscription").click()
        expect(page.get_by_role("link", name=f"Rules of {subscription}")).to_be_visible()

    page.get_by_role("link", name="Send", exact=True).click()
    page.get_by_label("Properties").fill('{"kind": "paid"}')
    outcomes = page.get_by_role("table", name="Routing").locator(".badge")
    page.get_by_role("button", name="Test the rules").click()
    expect(outcomes).to_have_text(["Matched", "No match"])
    page.get_by_role("button", name="Send message").click()
    page.get_by_role("link", name=f"{name}/subscriptions/audit #1").click()
    page.get_by_role("link", name=f"{name} #1").click()
    expect(outcomes).to_have_text(["Matched", "No match"])
    expect(page.get_by_role("table", name="Routing")).to_contain_text("<script>window.ran=1")

    page.get_by_role("link", name="Settings").click()
    page.get_by_role("button", name="Delete topic").click()
    page.get_by_role("button", name="Delete", exact=True).dblclick()
    expect(page.get_by_role("status")).to_have_text("It is deleted.")
    expect(page.get_by_role("link", name=name)).to_have_count(0)


def test_markup_in_bodies_ids_and_properties_stays_text(page, make_queue):
    queue = make_queue(sessions=True)
    fields = dict.fromkeys(["message_id", "session_id", "subject", "content_type"], MARKUP)
    queue.send_batch([qr.Message(MARKUP, properties={MARKUP: MARKUP}, **fields)] * 2)
    with queue.accept_session() as session:
        session.set_state(MARKUP.encode())
        session.dead_letter(session.receive()[0], MARKUP, MARKUP)

    def shows_it_as_text(times):
        assert page.locator("main").text_content().count(MARKUP) >= times, page.url
        assert page.locator("main img, main script, #x").count() == 0
        assert page.evaluate("window.ran") is None

    base, quoted = f"/console/queues/{queue.name}", quote(MARKUP, safe="")
    for path, times in [
        ("", 3),
        (f"/messages?session={quoted}", 4),
        ("/sessions", 2),
        (f"/dead-letters?reason={quoted}", 6),
        ("/message?sequence=1", 10),
    ]:
        page.goto(base + path)
        shows_it_as_text(times)
    assert page.locator("#body").text_content() == MARKUP
    assert page.locator("#properties bdi").all_text_contents() == [MARKUP, MARKUP]

    page.goto(base)
    queue.send(qr.Message("", message_id=f"live{MARKUP}", session_id="s"))
    expect(page.get_by_role("link", name=f"live{MARKUP}")).to_be_visible()
    shows_it_as_text(4)
    page.goto(f"{base}/dead-letters")
    page.get_by_role("button", name=f"Delete: {MARKUP}").click()
    expect(page.get_by_role("heading", name="Delete 1 dead letter?")).to_be_visible()
    shows_it_as_text(1)


def tab_to(page, target):
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError("the keyboard never reached it")


def test_a_queue_is_made_and_sent_to_by_keyboard_alone(page, client):
    name = unique()
    page.goto("/")
    tab_to(page, page.get_by_role("link", name="New queue"))
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_label("Name", exact=True))
    page.keyboard.type(f"{name}\n")
    expect(page.get_by_role("status")).to_have_text("The queue is ready.")

    send = page.get_by_role("link", name="Send")
    tab_to(page, send)
    client.queue(name).send("first")
    expect(page.get_by_role("link", name="Messages 1")).to_be_visible()
    expect(send).to_be_focused()
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_label("Body"))
    page.keyboard.type("one\ntwo")
    page.keyboard.press("Tab")
    page.keyboard.type("typed\n")
    expect(page.get_by_role("status")).to_have_text("The message is sent.")
    assert [(m.text, m.message_id) for m in client.queue(name).peek(5)][1:] == [
        ("one\ntwo", "typed")
    ]

    page.wait_for_load_state()
    page.keyboard.type("/absent\n")
    expect(page.get_by_role("alert")).to_contain_text("No message with the id 'absent'")


def test_selected_dead_letters_are_deleted_after_a_question(page, make_queue):
    queue = make_queue()
    queue.send_batch([qr.Message("", message_id=name) for name in "abc"])
    for message in queue.receive(3):
        queue.dead_letter(message, "Bad")
    page.goto(f"/console/queues/{queue.name}/dead-letters")
    expect(page.get_by_role("button", name="Delete selected")).to_be_disabled()
    page.get_by_label("Select all on this page").check()
    page.get_by_label("Select b").uncheck()
    page.get_by_role("button", name="Delete selected").click()
    expect(page.get_by_role("heading", name="Delete 2 dead letters?")).to_be_visible()
    assert queue.stats().dead_lettered == 3
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("status")).to_have_text("Deleted 2 dead letters.")
    assert [message.message_id for message in queue.dead_letters.peek(5)] == ["b"]


def test_the_theme_follows_the_system_until_it_is_switched(page):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    page.goto("/")
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert not is_dark()
