package sdks;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static sdks.BusQueue.ADMIN;

import com.azure.core.exception.ResourceExistsException;
import com.azure.messaging.servicebus.ServiceBusMessage;
import com.azure.messaging.servicebus.ServiceBusReceivedMessage;
import com.azure.messaging.servicebus.administration.models.CorrelationRuleFilter;
import com.azure.messaging.servicebus.administration.models.CreateQueueOptions;
import com.azure.messaging.servicebus.administration.models.CreateRuleOptions;
import com.azure.messaging.servicebus.administration.models.CreateSubscriptionOptions;
import com.azure.messaging.servicebus.administration.models.MessagingSku;
import com.azure.messaging.servicebus.administration.models.SqlRuleAction;
import com.azure.messaging.servicebus.administration.models.SqlRuleFilter;
import com.azure.messaging.servicebus.administration.models.TrueRuleFilter;
import java.time.Duration;
import java.util.List;
import org.junit.jupiter.api.Test;

class AzureAdministrationTest {
  @Test
  void azureAdministration() {
    var lock = Duration.ofSeconds(45);
    try (var queue = new BusQueue(new CreateQueueOptions().setLockDuration(lock).setUserMetadata("<&>"))) {
      assertThrows(ResourceExistsException.class, () -> ADMIN.createQueue(queue.name));
      var updated = ADMIN.updateQueue(ADMIN.getQueue(queue.name).setMaxDeliveryCount(3));
      assertEquals(
          List.of(queue.name, lock, "<&>", 3),
          List.of(updated.getName(), updated.getLockDuration(), updated.getUserMetadata(), updated.getMaxDeliveryCount()));

      queue.send("a");
      var counts = ADMIN.getQueueRuntimeProperties(queue.name);
      assertEquals(1, counts.getActiveMessageCount());
      AzureTest.assertAbout(Duration.ZERO, counts.getCreatedAt());
      assertTrue(ADMIN.listQueues().stream().anyMatch(listed -> listed.getName().equals(queue.name)));
      assertEquals(MessagingSku.STANDARD, ADMIN.getNamespaceProperties().getMessagingSku());
      ADMIN.deleteQueue(queue.name);
      assertFalse(ADMIN.getQueueExists(queue.name));
    }
  }

  @Test
  void azureTopics() {
    var topic = ADMIN.createTopic(Broker.uniqueName()).getName();
    ADMIN.createSubscription(topic, "all");
    assertInstanceOf(TrueRuleFilter.class, ADMIN.getRule(topic, "all", "$Default").getFilter());

    var rule = new CreateRuleOptions(new SqlRuleFilter("n > 5")).setAction(new SqlRuleAction("SET size = 'large'"));
    ADMIN.createSubscription(topic, "sql", "large", new CreateSubscriptionOptions(), rule);
    var listed = ADMIN.listRules(topic, "sql").stream().map(one -> (SqlRuleFilter) one.getFilter());
    assertEquals(List.of("n > 5"), listed.map(SqlRuleFilter::getSqlExpression).toList());

    ADMIN.createSubscription(topic, "correlation");
    var clients = BusQueue.clients();
    try (var rules = clients.ruleManager().topicName(topic).subscriptionName("correlation").buildClient();
        var sender = clients.sender().topicName(topic).buildClient()) {
      var red = new CorrelationRuleFilter().setLabel("red");
      red.getProperties().put("n", 1);
      rules.createRule("red", new CreateRuleOptions(red));
      rules.deleteRule("$Default");
      var filters = rules.listRules().stream().map(one -> (CorrelationRuleFilter) one.getFilter()).toList();
      assertEquals(List.of("red"), filters.stream().map(CorrelationRuleFilter::getLabel).toList());
      assertEquals("{n=1}", filters.get(0).getProperties().toString());

      sender.sendMessages(List.of(numbered("a", 1).setSubject("red"), numbered("b", 9)));
      assertEquals(1, ADMIN.getSubscriptionRuntimeProperties(topic, "correlation").getActiveMessageCount());
      expect(topic, "all", "a", "b");
      expect(topic, "correlation", "a");
      assertEquals("large", expect(topic, "sql", "b").getApplicationProperties().get("size"));
    }

    assertEquals(3, ADMIN.getTopicRuntimeProperties(topic).getSubscriptionCount());
    assertEquals("m", ADMIN.updateTopic(ADMIN.getTopic(topic).setUserMetadata("m")).getUserMetadata());
    var subscription = ADMIN.getSubscription(topic, "all").setMaxDeliveryCount(3);
    assertEquals(3, ADMIN.updateSubscription(subscription).getMaxDeliveryCount());
    ADMIN.deleteSubscription(topic, "all");
    assertEquals(2, ADMIN.listSubscriptions(topic).stream().count());
    ADMIN.deleteTopic(topic);
    assertFalse(ADMIN.getTopicExists(topic));
  }

  private static ServiceBusMessage numbered(String body, int n) {
    var message = new ServiceBusMessage(body);
    message.getApplicationProperties().put("n", n);
    return message;
  }

  private static ServiceBusReceivedMessage expect(String topic, String subscription, String... bodies) {
    try (var receiver = BusQueue.clients().receiver().topicName(topic).subscriptionName(subscription).buildClient()) {
      return BusQueue.expect(receiver, bodies).get(0);
    }
  }
}
