// Makes one SDK call for each line of JSON on standard input, and prints its outcome.
// The endpoints and credentials come from the environment, as `qrt run` sets them.
import assert from "node:assert/strict";
import { subscribe } from "node:diagnostics_channel";
import { createInterface } from "node:readline";
import { SQS } from "@aws-sdk/client-sqs";
import { ServiceBusClient } from "@azure/service-bus";

const env = process.env;
assert.match(env.AWS_ENDPOINT_URL_SQS ?? "", /^http:\/\/127\.0\.0\.1:/);
assert.match(env.SERVICEBUS_CONNECTION_STRING ?? "", /^Endpoint=sb:\/\/127\.0\.0\.1:/);

const aws = new SQS({
  endpoint: env.AWS_ENDPOINT_URL_SQS,
  region: env.AWS_REGION,
  credentials: { accessKeyId: env.AWS_ACCESS_KEY_ID, secretAccessKey: env.AWS_SECRET_ACCESS_KEY },
  maxAttempts: 1,
});
const QueueUrl = `${env.AWS_ENDPOINT_URL_SQS}/000000000000/jobs`;
let last;

const sqs = {
  send: (MessageBody, DelaySeconds) => aws.sendMessage({ QueueUrl, MessageBody, DelaySeconds }),
  async receive() {
    [last] = (await aws.receiveMessage({ QueueUrl, WaitTimeSeconds: 20 })).Messages;
    return [last.Body, last.MessageId];
  },
  complete: () => aws.deleteMessage({ QueueUrl, ReceiptHandle: last.ReceiptHandle }),
  close() {},
};

let azure;
function links() {
  if (!azure) {
    const options = { retryOptions: { maxRetries: 0, timeoutInMs: 20_000 } };
    const client = new ServiceBusClient(env.SERVICEBUS_CONNECTION_STRING, options);
    const receiver = client.createReceiver("jobs", { maxAutoLockRenewalDurationInMs: 0 });
    azure = { client, receiver, sender: client.createSender("jobs"), cut: new AbortController() };
  }
  return azure;
}

// After its connection is cut, this SDK waits out a send's whole timeout. Abort the send instead.
subscribe("net.client.socket", ({ socket }) => {
  const cut = azure?.cut;
  socket.once("close", () => cut?.abort());
});

const servicebus = {
  send(body, delay) {
    const scheduledEnqueueTimeUtc = delay ? new Date(Date.now() + delay * 1000) : undefined;
    const { sender, cut } = links();
    const message = { body: Buffer.from(body), scheduledEnqueueTimeUtc };
    return sender.sendMessages(message, { abortSignal: cut.signal });
  },
  async receive() {
    [last] = await links().receiver.receiveMessages(1, { maxWaitTimeInMs: 20_000 });
    return [last.body.toString(), last.messageId];
  },
  complete: () => links().receiver.completeMessage(last),
  async close() {
    const client = azure?.client;
    azure = undefined;
    await client?.close();
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [sdk, call, ...values] = JSON.parse(line);
  try {
    const result = await { sqs, servicebus }[sdk][call](...values);
    console.log(JSON.stringify({ result: Array.isArray(result) ? result : null }));
  } catch (error) {
    console.log(JSON.stringify({ error: `${error.name} ${error.code} ${error.message}` }));
  }
}
process.exit(0);
