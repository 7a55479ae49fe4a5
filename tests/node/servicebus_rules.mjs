// Carries out the plan that test_rules.py writes to standard input, and prints what it finds.
import { readFileSync } from "node:fs";
import { ServiceBusAdministrationClient, ServiceBusClient } from "@azure/service-bus";

const plan = JSON.parse(readFileSync(0, "utf8"), (_, value) => (value?.date ? new Date(value.date) : value));
const address = process.env.SERVICEBUS_CONNECTION_STRING;
const options = { retryOptions: { maxRetries: 0 } };
const admin = new ServiceBusAdministrationClient(address, options);
const client = new ServiceBusClient(address, options);
const topic = "js-rules";

const createRule = (subscription, { name, filter, action }) =>
  admin.createRule(topic, subscription, name, filter, action);

async function read(names, receiverOptions) {
  const found = {};
  for (const name of names) {
    const messages = await client.createReceiver(topic, name, receiverOptions).peekMessages(100);
    found[name] = messages.map((each) => Object.fromEntries(Object.keys(plan.message).map((key) => [key, each[key]])));
  }
  return found;
}

await admin.createTopic(topic);
for (const [name, [first, ...others]] of Object.entries(plan.subscriptions)) {
  const deadLetteringOnFilterEvaluationExceptions = name !== "dropping";
  await admin.createSubscription(topic, name, { defaultRuleOptions: first, deadLetteringOnFilterEvaluationExceptions });
  if (!first) await admin.deleteRule(topic, name, "$Default");
  for (const rule of others) await createRule(name, rule);
}
const refusals = [];
for (const rule of plan.refused) {
  refusals.push(await createRule("ruleless", rule).then(() => [201, ""], (error) => [error.statusCode, error.message]));
}
try {
  await client.createSender(topic).sendMessages({ body: "body", ...plan.message });
  const counts = {};
  for await (const each of admin.listSubscriptionsRuntimeProperties(topic)) {
    counts[each.subscriptionName] = [each.activeMessageCount, each.deadLetterMessageCount];
  }
  const active = await read(plan.read, {});
  const dead = await read(plan.readDead, { subQueueType: "deadLetter" });
  console.log(JSON.stringify({ counts, refusals, active, dead }));
} finally {
  await client.close();
}
