// Outcomes that @azure/service-bus gives in one tick must each reach their own message.
import assert from "node:assert/strict";
import { ServiceBusAdministrationClient, ServiceBusClient } from "@azure/service-bus";

const address = process.env.SERVICEBUS_CONNECTION_STRING;
const admin = new ServiceBusAdministrationClient(address);
const client = new ServiceBusClient(address, { retryOptions: { maxRetries: 0 } });
console.error = (...words) => assert.fail(`rhea complained: ${words}`);

async function filledQueue(name, count, requiresSession = false) {
  await admin.createQueue(name, { maxDeliveryCount: 1, requiresSession });
  const numbers = [...Array(count).keys()];
  await client.createSender(name).sendMessages(numbers.map((body) => ({ body, sessionId: "s" })));
  return numbers;
}

async function deadLetters(name, count) {
  while ((await admin.getQueueRuntimeProperties(name)).activeMessageCount > 0) {
    await new Promise((resolve) => setTimeout(resolve, 20));
  }
  const receiver = client.createReceiver(name, { subQueueType: "deadLetter" });
  return (await receiver.peekMessages(count)).sort((a, b) => a.body - b.body);
}

async function subscribing() {
  const numbers = await filledQueue("outcomes-subscribed", 100);
  const handlers = {
    processMessage: async ({ body }) => assert.equal(body % 2, 0),
    processError: async () => {},
  };
  client.createReceiver("outcomes-subscribed").subscribe(handlers, { maxConcurrentCalls: 10 });
  const dead = await deadLetters("outcomes-subscribed", 100);
  assert.deepEqual(dead.map((m) => m.body), numbers.filter((n) => n % 2));
}

async function settlingTogether(name, count, inSession) {
  const numbers = await filledQueue(name, count, inSession);
  const receiver = inSession ? await client.acceptNextSession(name) : client.createReceiver(name);
  const settle = (m) =>
    m.body % 10 > 1
      ? receiver.completeMessage(m)
      : receiver.deadLetterMessage(m, { deadLetterReason: `${m.body}`, deadLetterErrorDescription: "" });
  for (let left = count; left > 0; ) {
    const messages = await receiver.receiveMessages(left, { maxWaitTimeInMs: 30_000 });
    assert.notEqual(messages.length, 0);
    await Promise.all(messages.map(settle));
    left -= messages.length;
  }
  const dead = await deadLetters(name, 250);
  const expected = numbers.filter((n) => n % 10 <= 1).map((n) => [n, `${n}`]);
  assert.deepEqual(dead.map((m) => [m.body, m.deadLetterReason]), expected);
}

try {
  await subscribing();
  await settlingTogether("outcomes-session", 20, true);
  // This is more than fits in rhea's window, or in the credit that it first gives the spacer link.
  await settlingTogether("outcomes-many", 1200, false);
} finally {
  await client.close();
}
console.log("ok");
