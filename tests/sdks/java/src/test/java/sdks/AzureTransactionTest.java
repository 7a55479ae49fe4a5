package sdks;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static sdks.BusQueue.expect;

import com.azure.messaging.servicebus.ServiceBusMessage;
import com.azure.messaging.servicebus.administration.models.CreateQueueOptions;
import com.azure.messaging.servicebus.models.AbandonOptions;
import com.azure.messaging.servicebus.models.CompleteOptions;
import com.azure.messaging.servicebus.models.DeadLetterOptions;
import com.azure.messaging.servicebus.models.DeferOptions;
import java.time.Duration;
import java.time.OffsetDateTime;
import java.util.List;
import org.junit.jupiter.api.Test;

class AzureTransactionTest {
  @Test
  void azureTransactionCommitsEverySettlementAndSend() {
    try (var queue = new BusQueue(); var dead = queue.deadLetters()) {
      queue.send("complete", "abandon", "defer", "dead");
      var held = queue.expect("complete", "abandon", "defer", "dead");
      var receiver = queue.receiver;
      var transaction = receiver.createTransaction();
      receiver.complete(held.get(0), new CompleteOptions().setTransactionContext(transaction));
      receiver.abandon(held.get(1), new AbandonOptions().setTransactionContext(transaction));
      receiver.defer(held.get(2), new DeferOptions().setTransactionContext(transaction));
      receiver.deadLetter(
          held.get(3), new DeadLetterOptions().setDeadLetterReason("why").setTransactionContext(transaction));
      queue.sender.sendMessage(new ServiceBusMessage("one"), transaction);
      queue.sender.sendMessages(List.of(new ServiceBusMessage("two"), new ServiceBusMessage("three")), transaction);
      assertEquals(4, receiver.peekMessages(10, 0).stream().count());
      receiver.commitTransaction(transaction);

      queue.expect("abandon", "one", "two", "three").forEach(receiver::complete);
      assertEquals("why", expect(dead, "dead").get(0).getDeadLetterReason());
      var deferred = receiver.receiveDeferredMessage(held.get(2).getSequenceNumber());
      transaction = receiver.createTransaction();
      receiver.complete(deferred, new CompleteOptions().setTransactionContext(transaction));
      assertEquals("defer", receiver.peekMessage(0).getBody().toString());
      receiver.commitTransaction(transaction);
      queue.assertEmpty();
    }
  }

  @Test
  void azureTransactionRollsBack() {
    try (var queue = new BusQueue()) {
      queue.send("input");
      var input = queue.expect("input").get(0);
      var transaction = queue.receiver.createTransaction();
      queue.receiver.complete(input, new CompleteOptions().setTransactionContext(transaction));
      queue.sender.sendMessage(new ServiceBusMessage("output"), transaction);
      queue.receiver.rollbackTransaction(transaction);
      assertEquals(1, queue.receiver.peekMessages(10, 0).stream().count());
      Broker.advance(Duration.ofMinutes(2));
      queue.receiver.complete(queue.expect("input").get(0));
      queue.assertEmpty();
    }
  }

  @Test
  void azureTransactionFailsWholeOnALostLock() {
    try (var queue = new BusQueue()) {
      queue.send("input");
      var transaction = queue.receiver.createTransaction();
      queue.receiver.complete(queue.expect("input").get(0), new CompleteOptions().setTransactionContext(transaction));
      queue.sender.sendMessage(new ServiceBusMessage("output"), transaction);
      Broker.advance(Duration.ofMinutes(2));
      var refusal = assertThrows(RuntimeException.class, () -> queue.receiver.commitTransaction(transaction));
      assertTrue(refusal.getMessage().contains("rolled back"), refusal.toString());
      assertEquals(1, queue.receiver.peekMessages(10, 0).stream().count());
    }
  }

  @Test
  void azureTransactionSchedules() {
    try (var queue = new BusQueue()) {
      var due = OffsetDateTime.now().plusYears(1);
      var transaction = queue.sender.createTransaction();
      var number = queue.sender.scheduleMessage(new ServiceBusMessage("later"), due, transaction);
      queue.assertEmpty();
      queue.sender.commitTransaction(transaction);
      assertEquals("later", queue.receiver.peekMessage(0).getBody().toString());
      queue.sender.cancelScheduledMessage(number);
      queue.assertEmpty();
    }
  }

  @Test
  void azureTransactionInASession() {
    try (var queue = new BusQueue(new CreateQueueOptions().setSessionRequired(true));
        var sessions = queue.clients.sessionReceiver().queueName(queue.name).buildClient()) {
      queue.sender.sendMessage(new ServiceBusMessage("first").setSessionId("one"));
      try (var session = sessions.acceptSession("one")) {
        var first = expect(session, "first").get(0);
        var transaction = session.createTransaction();
        session.complete(first, new CompleteOptions().setTransactionContext(transaction));
        queue.sender.sendMessage(new ServiceBusMessage("second").setSessionId("one"), transaction);
        session.commitTransaction(transaction);
        session.complete(expect(session, "second").get(0));
        assertNull(session.peekMessage(0));
      }
    }
  }

  @Test
  void azureTransactionAcrossEntities() {
    var topic = Broker.uniqueName();
    BusQueue.ADMIN.createTopic(topic);
    BusQueue.ADMIN.createSubscription(topic, "all");
    var clients = BusQueue.clients().enableCrossEntityTransactions();
    try (var source = new BusQueue();
        var target = new BusQueue();
        var receiver = clients.receiver().queueName(source.name).buildClient();
        var sender = clients.sender().queueName(target.name).buildClient();
        var publisher = clients.sender().topicName(topic).buildClient();
        var subscriber = BusQueue.clients().receiver().topicName(topic).subscriptionName("all").buildClient()) {
      source.send("order");
      var order = expect(receiver, "order").get(0);
      var transaction = receiver.createTransaction();
      receiver.complete(order, new CompleteOptions().setTransactionContext(transaction));
      sender.sendMessage(new ServiceBusMessage("invoice"), transaction);
      publisher.sendMessage(new ServiceBusMessage("billed"), transaction);
      target.assertEmpty();
      receiver.commitTransaction(transaction);
      source.assertEmpty();
      target.expect("invoice");
      expect(subscriber, "billed");
    }
  }
}
