// A round trip over Node's own WebSocket, through @azure/service-bus. The queue's name is on stdin.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { ServiceBusClient } from "@azure/service-bus";

const address = process.env.SERVICEBUS_CONNECTION_STRING;
const queue = readFileSync(0, "utf8");
const client = new ServiceBusClient(address, {
  customEndpointAddress: address.match(/sb:\/\/[^;]+/)[0],
  webSocketOptions: { webSocket: WebSocket },
  retryOptions: { maxRetries: 0 },
});

const body = Buffer.alloc(200_000, "ab");
await client.createSender(queue).sendMessages({ body });
const receiver = client.createReceiver(queue);
const [message] = await receiver.receiveMessages(1, { maxWaitTimeInMs: 30_000 });
assert.deepEqual(message.body, body);
await receiver.completeMessage(message);
await client.close();
