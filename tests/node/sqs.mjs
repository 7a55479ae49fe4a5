// Drives the broker with the AWS SDK for JavaScript, which checks the MD5 of every body.
// The endpoint, region and credentials come from the environment, as `qrt env` prints them.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { QueueDoesNotExist, SQS } from "@aws-sdk/client-sqs";

assert.match(process.env.AWS_ENDPOINT_URL_SQS ?? "", /^http:\/\/127\.0\.0\.1:/);
// They are passed explicitly, so that the SDK never searches for credentials.
const sqs = new SQS({
  endpoint: process.env.AWS_ENDPOINT_URL_SQS,
  credentials: {
    accessKeyId: process.env.AWS_ACCESS_KEY_ID,
    secretAccessKey: process.env.AWS_SECRET_ACCESS_KEY,
  },
  maxAttempts: 1,
});

const { QueueUrl } = await sqs.createQueue({
  QueueName: `node-${randomUUID()}.fifo`,
  Attributes: { FifoQueue: "true", ContentBasedDeduplication: "true" },
});
const bodies = ['Héllo <&> "😀"\r\n', "second", "third"];
const first = await sqs.sendMessage({
  QueueUrl,
  MessageBody: bodies[0],
  MessageGroupId: "g",
  MessageAttributes: { Foo: { DataType: "String", StringValue: "Bar" } },
});
assert.equal(first.MD5OfMessageAttributes, "ae7155c6026991b6d54b11589678bf9c");

const blob = { DataType: "Binary", BinaryValue: Uint8Array.of(0, 255) };
const batch = await sqs.sendMessageBatch({
  QueueUrl,
  Entries: [bodies[1], "\0", bodies[2]].map((MessageBody, index) => ({
    Id: `m${index}`,
    MessageBody,
    MessageGroupId: "g",
    MessageAttributes: { blob },
  })),
});
assert.deepEqual(batch.Failed.map(({ Id, Code }) => [Id, Code]), [["m1", "InvalidMessageContents"]]);

const { Messages } = await sqs.receiveMessage({
  QueueUrl,
  MaxNumberOfMessages: 10,
  WaitTimeSeconds: 5,
  MessageAttributeNames: ["All"],
});
assert.deepEqual(Messages.map(({ Body }) => Body), bodies);
assert.deepEqual([...Messages[1].MessageAttributes.blob.BinaryValue], [0, 255]);

const deleted = await sqs.deleteMessageBatch({
  QueueUrl,
  Entries: Messages.map(({ MessageId, ReceiptHandle }) => ({ Id: MessageId, ReceiptHandle })),
});
assert.equal(deleted.Successful.length, 3);

// Given no endpoint, the SDK would call the host that the queue's URL names.
assert.equal(new URL(QueueUrl).origin, process.env.AWS_ENDPOINT_URL_SQS);
await sqs.deleteQueue({ QueueUrl });
await assert.rejects(sqs.purgeQueue({ QueueUrl }), QueueDoesNotExist);
console.log("ok");
