// Drives the broker with @azure/service-bus. Takes its settings from what `qrt env` prints.
import assert from "node:assert/strict";
import dns from "node:dns";
import { ServiceBusAdministrationClient, ServiceBusClient } from "@azure/service-bus";

// Whatever name the broker is known by, it is on this machine.
const lookup = dns.lookup;
dns.lookup = (_name, ...rest) => lookup("127.0.0.1", ...rest);

const address = process.env.SERVICEBUS_CONNECTION_STRING;
const options = { retryOptions: { maxRetries: 0 } };
const admin = new ServiceBusAdministrationClient(address, options);
const client = new ServiceBusClient(address, options);
const patient = { maxWaitTimeInMs: 30_000 };

async function receive(receiver, count) {
  const messages = [];
  while (messages.length < count) {
    const more = await receiver.receiveMessages(count - messages.length, patient);
    assert.notEqual(more.length, 0);
    messages.push(...more);
  }
  return messages;
}

async function administration() {
  const created = await admin.createQueue("js/admin", { lockDuration: "PT45S", userMetadata: "<&>" });
  assert.deepEqual([created.name, created.lockDuration], ["js/admin", "PT45S"]);
  await assert.rejects(admin.createQueue("JS/admin"), { statusCode: 409 });
  const updated = await admin.updateQueue({ ...(await admin.getQueue("js/admin")), maxDeliveryCount: 3 });
  assert.deepEqual([updated.maxDeliveryCount, updated.userMetadata], [3, "<&>"]);
  await admin.createQueue("js-plain");
  await admin.createQueue("js-sessions", { requiresSession: true });
  await admin.updateQueue({ ...updated, forwardTo: "js-plain", forwardDeadLetteredMessagesTo: "js-plain" });
  const names = [];
  for await (const page of admin.listQueues().byPage({ maxPageSize: 2 })) {
    names.push(...page.map((queue) => queue.name));
  }
  assert.deepEqual(names.filter((name) => name.startsWith("js")), ["js-plain", "js-sessions", "js/admin"]);
  await admin.deleteQueue("js/admin");
  assert.equal(await admin.queueExists("js/admin"), false);
  assert.equal((await admin.getNamespaceProperties()).messagingSku, "Standard");
  await assert.rejects(admin.createTopic("js-plain"), { statusCode: 409 });
}

async function settlements() {
  const sender = client.createSender("js-plain");
  const receiver = client.createReceiver("js-plain");
  const applicationProperties = { text: "é", whole: 7, real: 1.5, flag: true, when: new Date(5000) };
  await sender.sendMessages({ body: { n: 0 }, applicationProperties, subject: "s", timeToLive: 600_000 });
  await sender.sendMessages([1, 2, 3].map((n) => ({ body: { n } })));
  const [first, second, third, fourth] = await receive(receiver, 4);
  assert.deepEqual([first.body, first.subject, first.deliveryCount], [{ n: 0 }, "s", 0]);
  assert.deepEqual(first.applicationProperties, { ...applicationProperties, when: 5000 });
  assert.equal(first.expiresAtUtc - first.enqueuedTimeUtc, 600_000);
  assert.ok((await receiver.renewMessageLock(first)) > new Date());
  await receiver.completeMessage(first);
  await receiver.abandonMessage(second, { attempt: "two" });
  await receiver.deferMessage(third);
  await receiver.deadLetterMessage(fourth, { deadLetterReason: "why", deadLetterErrorDescription: "how", extra: 1 });

  const [again] = await receive(receiver, 1);
  assert.deepEqual([again.deliveryCount, again.applicationProperties], [1, { attempt: "two" }]);
  await receiver.completeMessage(again);
  const [deferred] = await receiver.receiveDeferredMessages(third.sequenceNumber);
  assert.deepEqual([deferred.body, deferred.state], [{ n: 2 }, "deferred"]);
  await receiver.completeMessage(deferred);
  assert.deepEqual(await receiver.receiveMessages(5, { maxWaitTimeInMs: 50 }), []);

  const [later] = await sender.scheduleMessages({ body: "later" }, new Date(Date.now() + 3_600_000));
  const [peeked] = await receiver.peekMessages(5, { fromSequenceNumber: later });
  assert.equal(peeked.state, "scheduled");
  const counts = await admin.getQueueRuntimeProperties("js-plain");
  assert.deepEqual([counts.activeMessageCount, counts.scheduledMessageCount, counts.deadLetterMessageCount], [0, 1, 1]);
  await sender.cancelScheduledMessages(later);

  const deadLetters = client.createReceiver("js-plain", { subQueueType: "deadLetter", receiveMode: "receiveAndDelete" });
  const [dead] = await receive(deadLetters, 1);
  assert.deepEqual([dead.deadLetterReason, dead.deadLetterErrorDescription, dead.applicationProperties.extra], ["why", "how", 1]);

  const large = Buffer.alloc(200_000, 0xfe);
  const streamed = new Promise((processMessage, reject) =>
    receiver.subscribe({ processMessage: async (m) => processMessage(m), processError: async (e) => reject(e.error) }),
  );
  await sender.sendMessages({ body: large });
  assert.deepEqual((await streamed).body, large);
}

async function sessions() {
  const waiting = client.acceptNextSession("js-sessions");
  await client.createSender("js-sessions").sendMessages(["a", "b"].map((body) => ({ body, sessionId: "one" })));
  const session = await waiting;
  assert.equal(session.sessionId, "one");
  assert.ok(Math.abs(session.sessionLockedUntilUtc - Date.now()) < 120_000);
  await assert.rejects(client.acceptSession("js-sessions", "one"), { code: "SessionCannotBeLocked" });
  await session.setSessionState({ step: 1 });
  await session.renewSessionLock();
  const [a] = await receive(session, 2);
  await session.completeMessage(a);
  await session.close();

  const resumed = await client.acceptSession("js-sessions", "one");
  assert.deepEqual(await resumed.getSessionState(), { step: 1 });
  const [b] = await receive(resumed, 1);
  assert.deepEqual([b.body, b.deliveryCount], ["b", 0]);
}

async function refusals() {
  const notFound = { code: "MessagingEntityNotFound" };
  await assert.rejects(client.createSender("missing").sendMessages({ body: "x" }), notFound);
  await assert.rejects(client.createReceiver("missing").receiveMessages(1), notFound);
  await assert.rejects(client.createReceiver("missing").peekMessages(1), notFound);
  await assert.rejects(client.createReceiver("news", "all").receiveMessages(1), notFound);
  await assert.rejects(client.createSender("js-sessions").sendMessages({ body: "x" }), /session/);
}

try {
  await administration();
  await Promise.all([settlements(), sessions()]);
  await refusals();
} finally {
  await client.close();
}
console.log("ok");
