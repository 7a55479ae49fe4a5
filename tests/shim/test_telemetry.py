import json
import logging
import uuid

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON, ParentBased
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

import queue_runtime as qr
from queue_runtime import telemetry
from queue_runtime.telemetry import metrics, tracing
from tests.support.client_faults import Faults
from tests.support.workers import drained, new_queue, working


@pytest.fixture
def traced(monkeypatch):
    """The global tracer provider can be set only once, so the example's test covers that."""

    def start(sampler=ALWAYS_ON):
        exporter, provider = InMemorySpanExporter(), TracerProvider(sampler, shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        monkeypatch.setattr(telemetry, "_tracing_is_on", True)
        monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("test"))
        return exporter.get_finished_spans

    return start


async def test_metrics_count_what_happened(queue_client):
    queue = await new_queue(queue_client, uuid.uuid4().hex, sessions=True)
    labels = {"provider": queue_client.capabilities.provider, "queue": queue.name}

    def value(name, **more):
        return REGISTRY.get_sample_value(f"queue_runtime_{name}", labels | more)

    async def handle(message):
        assert value("active_sessions") == 1
        if message.text == "bad":
            raise qr.Reject("Bad")

    Faults(queue_client).fail("send", qr.Throttled("slow down"))
    await queue.send_batch([qr.Message(body, session_id="s") for body in ("a" * 100, "bad")])
    with pytest.raises(qr.InvalidArgument):
        await queue.send("no session")
    async with working(queue, handle):
        await drained(queue)

    assert value("messages_sent_total") == value("messages_received_total") == 2
    assert value("messages_settled_total", operation="complete") == 1
    assert value("messages_settled_total", operation="dead_letter") == 1
    assert value("messages_failed_total") == 1
    assert value("retries_total", operation="send") == 1
    assert value("errors_total", operation="send", error="InvalidArgument") == 1
    assert value("operation_duration_seconds_count", operation="send") == 2
    assert (value("message_size_bytes_bucket", le="64.0"), value("message_size_bytes_sum")) == (
        1,
        103,
    )
    assert value("processing_duration_seconds_count") == 2
    assert value("session_duration_seconds_count") >= 1
    assert (value("active_sessions"), value("queue_depth", state="dead_lettered")) == (0, 1)


async def test_connections_are_counted_in_a_registry_of_your_own():
    registry = CollectorRegistry()
    qr.telemetry.register_metrics(registry)
    qr.telemetry.register_metrics(registry)
    async with qr.connect("memory://") as client:
        labels = {"provider": client.capabilities.provider}
        while_open = registry.get_sample_value("queue_runtime_connections", labels)
    assert registry.get_sample_value("queue_runtime_connections", labels) == while_open - 1
    assert generate_latest(registry).count(b"# TYPE queue_runtime_connections ") == 1


def test_queue_labels_are_bounded():
    by_queue = metrics.ProviderMetrics()
    for number in range(metrics.MAX_QUEUES + 5):
        by_queue[f"q{number}"].sent += 1
    assert (len(by_queue), by_queue[metrics.OTHER_QUEUES].sent) == (metrics.MAX_QUEUES + 1, 5)


async def test_without_a_tracer_provider_messages_carry_no_context(queue_client):
    queue = await new_queue(queue_client)
    await queue.send("a")
    assert (await queue.peek())[0].properties == {}


async def test_a_trace_follows_a_message_into_a_plain_handler(queue_client, traced):
    spans, inside = traced(), []
    queue = await new_queue(queue_client)
    sent = await queue.send("a")
    async with working(queue, lambda _: inside.append(trace.get_current_span().context)):
        await drained(queue)

    by_name = {span.name: span for span in spans()}
    assert len(spans()) == 4
    send, receive, process, complete = (
        by_name[f"{name} jobs"] for name in ("send", "receive", "process", "complete")
    )
    assert (send.kind.name, process.kind.name) == ("PRODUCER", "CONSUMER")
    assert send.attributes["messaging.message.id"] == sent.message_id
    assert complete.attributes["messaging.operation.type"] == "settle"
    assert receive.links[0].context.span_id == process.parent.span_id == send.context.span_id
    assert complete.context.trace_id == send.context.trace_id
    assert inside == [process.context]


async def test_failures_mark_their_spans(queue_client, traced):
    spans = traced()
    for call in (queue_client.queue("absent").send("a"), queue_client.queue("absent").receive()):
        with pytest.raises(qr.QueueNotFound):
            await call
    outcomes = [(span.status.is_ok, span.attributes["error.type"]) for span in spans()]
    assert outcomes == [(False, "QueueNotFound")] * 2


async def test_the_senders_sampling_decision_is_obeyed(queue_client, traced):
    queue = await new_queue(queue_client)
    spans = traced(ALWAYS_OFF)
    await queue.send("a")
    assert not spans()
    spans = traced(ParentBased(ALWAYS_ON))
    async with working(queue, lambda _: None):
        await drained(queue)
    assert [span.name for span in spans()] == ["receive jobs"]


@pytest.mark.parametrize("traceparent", ["nonsense", 7, b"\xff"])
async def test_a_malformed_context_starts_a_new_trace(queue_client, traced, traceparent):
    spans = traced()
    queue = await new_queue(queue_client)
    await queue.send(qr.Message("a", properties={"traceparent": traceparent}))
    async with working(queue, lambda _: None):
        await drained(queue)
    assert [span.parent for span in spans() if span.name == "process jobs"] == [None]


async def test_a_log_record_becomes_one_json_line(queue_client, caplog):
    queue = await new_queue(queue_client, max_delivery_count=1)
    await queue.send(qr.Message("private", message_id="a\nb"))
    async with working(queue, lambda _: 1 / 0, backoff=0):
        await drained(queue)
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    line = qr.telemetry.JsonFormatter().format(record)
    assert "\n" not in line
    assert "private" not in line
    fields = json.loads(line)
    assert (fields["event"], fields["queue"], fields["message_id"]) == (
        "handler_failed",
        "jobs",
        "a\nb",
    )
    assert "ZeroDivisionError" in fields["exception"]


async def test_a_handler_sends_within_its_trace_and_the_transaction_is_counted(traced):
    finished = traced()
    async with qr.connect("memory://") as client:
        source, target = [await new_queue(client, uuid.uuid4().hex) for _ in range(2)]
        await source.send("in")
        async with working(source, lambda message, context: context.send(target, "out")):
            await drained(source)
        (sent,) = await target.peek()
    spans = {span.name: span for span in finished()}
    whole = spans[f"transaction {source.name}"].context
    assert spans[f"complete {source.name}"].parent == spans[f"send {target.name}"].parent == whole
    assert whole.trace_id == spans[f"send {source.name}"].context.trace_id
    assert f"{spans[f'process {source.name}'].context.span_id:x}" in sent.properties["traceparent"]
    counted = metrics.by_provider["broker"]
    assert (counted[source.name].settled["complete"], counted[target.name].sent) == (1, 1)


async def test_a_publish_is_traced_and_counted_under_the_topics_name(queue_client, traced):
    name, finished = uuid.uuid4().hex, traced()
    await queue_client.create_topic(qr.TopicDefinition(name))
    await queue_client.create_subscription(name, qr.QueueDefinition("audit"))
    await queue_client.topic(name).send("a")
    await queue_client.topic(name).subscription("audit").receive()
    send, receive = finished()
    assert send.name == f"send {name}"
    assert {span.attributes["messaging.destination.name"] for span in (send, receive)} == {name}
    assert receive.attributes["messaging.destination.subscription.name"] == "audit"
    assert receive.links[0].context.span_id == send.context.span_id
    labels = {"provider": "broker", "queue": name}
    assert REGISTRY.get_sample_value("queue_runtime_messages_sent_total", labels) == 1
