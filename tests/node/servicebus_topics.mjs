// Topics, the rule manager and forwarding, through @azure/service-bus.
import assert from "node:assert/strict";
import { setTimeout } from "node:timers/promises";
import { ServiceBusAdministrationClient, ServiceBusClient } from "@azure/service-bus";

const address = process.env.SERVICEBUS_CONNECTION_STRING;
const options = { retryOptions: { maxRetries: 0 } };
const admin = new ServiceBusAdministrationClient(address, options);
const client = new ServiceBusClient(address, options);

async function all(items) {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}

async function next(receiver) {
  const [message] = await receiver.receiveMessages(1, { maxWaitTimeInMs: 30_000 });
  return message;
}

async function administration() {
  const topic = "js/topic";
  const authorizationRules = [
    { claimType: "SharedAccessKey", accessRights: ["Send"], keyName: "k", primaryKey: "one", secondaryKey: "two" },
  ];
  await admin.createTopic(topic, { enablePartitioning: true, authorizationRules });
  const updated = await admin.updateTopic({ ...(await admin.getTopic(topic)), userMetadata: "m" });
  assert.deepEqual([updated.name, updated.enablePartitioning, updated.userMetadata], [topic, true, "m"]);
  assert.deepEqual(updated.authorizationRules, authorizationRules);
  assert.ok((await all(admin.listTopics())).some(({ name }) => name === topic));

  const defaultRuleOptions = { name: "first", filter: { sqlExpression: "n =" } };
  await assert.rejects(admin.createSubscription(topic, "a", { defaultRuleOptions }), { statusCode: 400 });
  assert.equal(await admin.subscriptionExists(topic, "a"), false);
  defaultRuleOptions.filter = { sqlExpression: "n = @n", sqlParameters: { "@n": 1 } };
  await admin.createSubscription(topic, "a", { defaultRuleOptions });
  await admin.createSubscription(topic, "b");
  const changed = await admin.updateSubscription({ ...(await admin.getSubscription(topic, "b")), maxDeliveryCount: 2 });
  assert.deepEqual([changed.topicName, changed.subscriptionName, changed.maxDeliveryCount], [topic, "b", 2]);
  const pages = await all(admin.listSubscriptions(topic).byPage({ maxPageSize: 1 }));
  assert.deepEqual(pages.flat().map((each) => each.subscriptionName), ["a", "b"]);

  const [rule, ...others] = await all(admin.listRules(topic, "a"));
  assert.deepEqual([rule.name, rule.filter, others], ["first", defaultRuleOptions.filter, []]);
  const applicationProperties = { text: "7", n: 7, real: 1.5, flag: true, at: new Date(5000) };
  await admin.updateRule(topic, "a", { ...rule, filter: { subject: "s", applicationProperties } });
  const { filter } = await admin.getRule(topic, "a", "first");
  assert.deepEqual([filter.subject, filter.applicationProperties], ["s", applicationProperties]);
  assert.equal((await admin.getRule(topic, "b", "$Default")).filter.sqlExpression, "1=1");
  assert.equal((await admin.getTopicRuntimeProperties(topic)).subscriptionCount, 2);
  await admin.deleteTopic(topic);
  assert.equal(await admin.topicExists(topic), false);
}

async function ruleManager() {
  await admin.createTopic("js-managed");
  await admin.createSubscription("js-managed", "s");
  await admin.createRule("js-managed", "s", "never", { sqlExpression: "1=0" });
  const rules = client.createRuleManager("js-managed", "s");
  await rules.createRule("sql", { sqlExpression: "n > 1" }, { sqlExpression: "SET big = TRUE" });
  await rules.createRule("to", { to: "billing", applicationProperties: { n: 1 } });
  await assert.rejects(rules.createRule("sql", { sqlExpression: "1=1" }), { code: "MessagingEntityAlreadyExists" });
  await assert.rejects(rules.createRule("bad", { sqlExpression: "n >" }), /error parsing the SQL expression/);
  await assert.rejects(rules.deleteRule("missing"), /no rule named 'missing'/);
  const listed = await all(rules.listRules());
  assert.deepEqual(listed.map(({ name }) => name), ["$Default", "never", "sql", "to"]);
  assert.deepEqual(listed.slice(0, 3).map(({ filter }) => filter.sqlExpression), ["1=1", "1=0", "n > 1"]);
  assert.equal(listed[2].action.sqlExpression, "SET big = TRUE");
  assert.deepEqual([listed[3].filter.to, listed[3].filter.applicationProperties], ["billing", { n: 1 }]);
  await rules.deleteRule("$Default");

  const sent = [0, 1, 2].map((n) => ({ body: n, to: "billing", applicationProperties: { n } }));
  await client.createSender("js-managed").sendMessages(sent);
  const receiver = client.createReceiver("js-managed", "s");
  const [one, two] = [await next(receiver), await next(receiver)];
  assert.deepEqual([one.applicationProperties, two.applicationProperties], [{ n: 1 }, { n: 2, RuleName: "sql", big: true }]);
  await receiver.completeMessage(one);
  await receiver.deadLetterMessage(two, { deadLetterReason: "why", deadLetterErrorDescription: "how" });
  const dead = await next(client.createReceiver("js-managed", "s", { subQueueType: "deadLetter" }));
  assert.deepEqual([dead.body, dead.deadLetterReason], [2, "why"]);
}

async function forwarding() {
  const topic = "js-forwarding";
  await admin.createTopic(topic);
  await admin.createQueue("to-topic", { forwardTo: topic });
  await admin.createQueue("from-topic");
  await assert.rejects(admin.createSubscription(topic, "s", { forwardTo: "missing" }), { statusCode: 400 });
  const defaultRuleOptions = { name: "mark", filter: { sqlExpression: "1=1" }, action: { sqlExpression: "SET marked = 1" } };
  const onward = await admin.createSubscription(topic, "onward", { forwardTo: "from-topic", defaultRuleOptions });
  assert.match(onward.forwardTo, /:\/\/.+\/from-topic$/);
  await admin.createSubscription(topic, "loop", { forwardTo: topic, forwardDeadLetteredMessagesTo: "from-topic" });
  await assert.rejects(client.createReceiver(topic, "onward").receiveMessages(1), /auto-forwarding enabled/);
  await assert.rejects(client.createReceiver(topic, "onward").peekMessages(1), /auto-forwarding enabled/);
  const deadLetters = client.createReceiver(topic, "loop", { subQueueType: "deadLetter" });
  await assert.rejects(deadLetters.receiveMessages(1), /auto-forwarding enabled/);

  // The queue makes the first hop, so three copies get through and then the loop ends.
  await client.createSender("to-topic").sendMessages({ body: "x" });
  while ((await admin.getQueueRuntimeProperties("from-topic")).activeMessageCount < 4) await setTimeout(20);
  const arrived = await client.createReceiver("from-topic").peekMessages(10);
  assert.equal(arrived.filter((each) => each.applicationProperties.marked === 1).length, 3);
  const [ended] = arrived.filter((each) => each.deadLetterReason);
  assert.deepEqual([ended.deadLetterReason, ended.deadLetterSource], ["MaxTransferHopCountExceeded", `${topic}/Subscriptions/loop`]);
}

try {
  await Promise.all([administration(), ruleManager(), forwarding()]);
} finally {
  await client.close();
}
console.log("ok");
