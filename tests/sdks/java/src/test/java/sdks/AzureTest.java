package sdks;

import static com.azure.messaging.servicebus.ServiceBusFailureReason.MESSAGE_LOCK_LOST;
import static com.azure.messaging.servicebus.ServiceBusFailureReason.MESSAGE_SIZE_EXCEEDED;
import static com.azure.messaging.servicebus.ServiceBusFailureReason.MESSAGING_ENTITY_NOT_FOUND;
import static com.azure.messaging.servicebus.ServiceBusFailureReason.SESSION_LOCK_LOST;
import static java.time.Duration.ofDays;
import static java.time.Duration.ofHours;
import static java.time.Duration.ofMinutes;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static sdks.BusQueue.assertRefused;
import static sdks.BusQueue.expect;

import com.azure.core.amqp.exception.AmqpErrorCondition;
import com.azure.core.amqp.exception.AmqpException;
import com.azure.messaging.servicebus.ServiceBusMessage;
import com.azure.messaging.servicebus.administration.models.CreateQueueOptions;
import com.azure.messaging.servicebus.models.AbandonOptions;
import com.azure.messaging.servicebus.models.DeadLetterOptions;
import com.azure.messaging.servicebus.models.ServiceBusMessageState;
import com.azure.messaging.servicebus.models.ServiceBusReceiveMode;
import java.net.URI;
import java.time.Duration;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.Date;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import org.junit.jupiter.api.Test;
import reactor.core.Exceptions;

class AzureTest {
  @Test
  void azureSend() {
    try (var queue = new BusQueue(new CreateQueueOptions().setDuplicateDetectionRequired(true));
        var missing = queue.clients.sender().queueName("missing").buildClient()) {
      queue.sender.sendMessage(new ServiceBusMessage("a").setMessageId("once"));
      queue.sender.sendMessage(new ServiceBusMessage("a copy").setMessageId("once"));
      var large = "é".repeat(100_000);
      queue.send(large);
      var first = queue.expect("a", large).get(0);
      assertEquals(List.of(1L, 0L), List.of(first.getSequenceNumber(), first.getDeliveryCount()));
      assertAbout(Duration.ZERO, first.getEnqueuedTime());

      assertRefused(MESSAGE_SIZE_EXCEEDED, () -> queue.send("x".repeat(300_000)));
      assertRefused(MESSAGING_ENTITY_NOT_FOUND, () -> missing.sendMessage(new ServiceBusMessage("a")));
    }
  }

  @Test
  void azureBatch() {
    try (var queue = new BusQueue();
        var receiver = queue.receivers().receiveMode(ServiceBusReceiveMode.RECEIVE_AND_DELETE).buildClient()) {
      var batch = queue.sender.createMessageBatch();
      var bodies = new ArrayList<String>();
      while (batch.tryAddMessage(new ServiceBusMessage("%2000d".formatted(bodies.size())))) {
        bodies.add("%2000d".formatted(bodies.size()));
      }
      assertTrue(bodies.size() > 100);
      queue.sender.sendMessages(batch);
      expect(receiver, bodies.toArray(String[]::new));
      queue.assertEmpty();
    }
  }

  @Test
  void azureProperties() {
    var properties = new HashMap<String, Object>();
    for (var value : List.of("é", true, 'c', (byte) -8, (short) -16, -32, Long.MIN_VALUE, 1.5f, 0.1)) {
      properties.put(value.getClass().getSimpleName(), value);
    }
    properties.putAll(Map.of("uuid", UUID.randomUUID(), "date", new Date(5000), "span", ofHours(1)));
    properties.put("uri", URI.create("urn:order:1"));
    properties.put("offset", OffsetDateTime.parse("2020-01-02T03:04:05Z"));
    properties.put("null", null);
    var sent =
        new ServiceBusMessage("a")
            .setMessageId("id")
            .setCorrelationId("correlation")
            .setSubject("é")
            .setContentType("text/plain")
            .setTo("to")
            .setReplyTo("reply")
            .setReplyToSessionId("session")
            .setPartitionKey("key")
            .setTimeToLive(ofHours(1));
    sent.getApplicationProperties().putAll(properties);
    try (var queue = new BusQueue()) {
      queue.sender.sendMessage(sent);
      var got = queue.expect("a").get(0);
      assertEquals(properties, got.getApplicationProperties());
      assertEquals(
          List.of("id", "correlation", "é", "text/plain", "to", "reply", "session", "key", ofHours(1)),
          List.of(
              got.getMessageId(), got.getCorrelationId(), got.getSubject(), got.getContentType(), got.getTo(),
              got.getReplyTo(), got.getReplyToSessionId(), got.getPartitionKey(), got.getTimeToLive()));
    }
  }

  @Test
  void azureTimeToLive() {
    try (var queue = new BusQueue(new CreateQueueOptions().setDeadLetteringOnMessageExpiration(true));
        var dead = queue.deadLetters()) {
      queue.sender.sendMessage(new ServiceBusMessage("brief").setTimeToLive(ofHours(1)));
      queue.send("lasting");
      Broker.advance(ofHours(1));
      var lasting = queue.expect("lasting").get(0);
      assertTrue(lasting.getTimeToLive().toDays() >= 49, "its TTL is " + lasting.getTimeToLive());
      assertEquals("TTLExpiredException", expect(dead, "brief").get(0).getDeadLetterReason());

      // A message that had no time to live must not gain one by being sent again.
      queue.receiver.complete(lasting);
      queue.sender.sendMessage(new ServiceBusMessage(lasting));
      Broker.advance(ofDays(60));
      assertNotNull(queue.receiver.peekMessage(0));
    }
  }

  @Test
  void azureLocks() {
    try (var queue = new BusQueue(new CreateQueueOptions().setLockDuration(ofMinutes(5)))) {
      queue.send("a");
      var message = queue.expect("a").get(0);
      for (int i = 0; i < 2; i++) {
        Broker.advance(ofMinutes(3));
        assertAbout(ofMinutes(5), queue.receiver.renewMessageLock(message));
      }
      Broker.advance(ofMinutes(5));
      assertRefused(MESSAGE_LOCK_LOST, () -> queue.receiver.renewMessageLock(message));
      assertRefused(MESSAGE_LOCK_LOST, () -> queue.receiver.complete(message));
      assertEquals(1, queue.expect("a").get(0).getDeliveryCount());
    }
  }

  @Test
  void azureSettlement() {
    try (var queue = new BusQueue()) {
      queue.send("a");
      Map<String, Object> changes = Map.of("attempt", "two");
      queue.receiver.abandon(queue.expect("a").get(0), new AbandonOptions().setPropertiesToModify(changes));
      var again = queue.expect("a").get(0);
      assertEquals(changes, again.getApplicationProperties());
      assertEquals(1, again.getDeliveryCount());
      queue.receiver.complete(again);
      queue.assertEmpty();
    }
  }

  @Test
  void azureDeadLetters() {
    try (var queue = new BusQueue(new CreateQueueOptions().setMaxDeliveryCount(1));
        var receiver = queue.deadLetters()) {
      queue.send("refused", "unexplained", "poison");
      var messages = queue.expect("refused", "unexplained", "poison");
      var options = new DeadLetterOptions().setDeadLetterReason("why").setDeadLetterErrorDescription("how");
      queue.receiver.deadLetter(messages.get(0), options.setPropertiesToModify(Map.of("extra", 1L)));
      queue.receiver.deadLetter(messages.get(1));
      queue.receiver.abandon(messages.get(2));

      var dead = expect(receiver, "refused", "unexplained", "poison");
      assertEquals("why", dead.get(0).getDeadLetterReason());
      assertEquals("how", dead.get(0).getDeadLetterErrorDescription());
      assertEquals(1L, dead.get(0).getApplicationProperties().get("extra"));
      assertEquals("MaxDeliveryCountExceeded", dead.get(2).getDeadLetterReason());
      receiver.complete(dead.get(0));
    }
  }

  @Test
  void azureSessions() {
    try (var queue = new BusQueue(new CreateQueueOptions().setSessionRequired(true).setLockDuration(ofMinutes(5)));
        var sessions =
            queue.clients.sessionReceiver().queueName(queue.name).maxAutoLockRenewDuration(Duration.ZERO).buildClient();
        var rivals = BusQueue.clients().sessionReceiver().queueName(queue.name).buildClient()) {
      for (var body : List.of("a", "b")) {
        queue.sender.sendMessage(new ServiceBusMessage(body).setSessionId("one"));
      }
      try (var session = sessions.acceptNextSession()) {
        assertEquals("one", session.getSessionId());
        var refusal = assertThrows(RuntimeException.class, () -> rivals.acceptSession("one"));
        var cause = (AmqpException) Exceptions.unwrap(refusal);
        assertEquals(AmqpErrorCondition.SESSION_CANNOT_BE_LOCKED, cause.getErrorCondition());
        assertNull(session.getSessionState());
        session.setSessionState(new byte[] {0, -1});

        var first = expect(session, "a").get(0);
        assertEquals(9999, first.getLockedUntil().getYear());
        Broker.advance(ofMinutes(3));
        assertAbout(ofMinutes(5), session.renewSessionLock());
        Broker.advance(ofMinutes(3));
        session.complete(first);
      }
      try (var resumed = sessions.acceptNextSession()) {
        assertArrayEquals(new byte[] {0, -1}, resumed.getSessionState());
        expect(resumed, "b");
        Broker.advance(ofMinutes(5));
        assertRefused(SESSION_LOCK_LOST, resumed::renewSessionLock);
      }
    }
  }

  @Test
  void azureScheduling() {
    try (var queue = new BusQueue()) {
      var due = OffsetDateTime.now().plusHours(1);
      queue.sender.cancelScheduledMessage(queue.sender.scheduleMessage(new ServiceBusMessage("cancelled"), due));
      var later = List.of(new ServiceBusMessage("later"), new ServiceBusMessage("too"));
      assertIterableEquals(List.of(2L, 3L), queue.sender.scheduleMessages(later, due));
      var peeked = queue.receiver.peekMessages(5).stream().toList();
      assertEquals(2, peeked.size());
      assertEquals(ServiceBusMessageState.SCHEDULED, peeked.get(0).getState());
      assertAbout(ofHours(1), peeked.get(0).getScheduledEnqueueTime());
      queue.send("now");
      queue.receiver.complete(queue.expect("now").get(0));
      Broker.advance(ofHours(1));
      queue.expect("later", "too");
    }
  }

  @Test
  void azureDeferral() {
    try (var queue = new BusQueue()) {
      queue.send("a", "b");
      queue.expect("a", "b").forEach(queue.receiver::defer);
      var deferred = queue.receiver.receiveDeferredMessageBatch(List.of(1L, 2L)).stream().toList();
      assertEquals(ServiceBusMessageState.DEFERRED, deferred.get(0).getState());
      queue.receiver.renewMessageLock(deferred.get(0));
      queue.receiver.complete(deferred.get(0));
      queue.receiver.deadLetter(deferred.get(1), new DeadLetterOptions().setDeadLetterReason("why"));
      queue.assertEmpty();
    }
  }

  @Test
  void azureRestart() {
    try (var queue = new BusQueue(new CreateQueueOptions().setLockDuration(ofMinutes(5)))) {
      for (var how : List.of("stop", "kill")) {
        queue.send("held", "waiting");
        var held = queue.expect("held").get(0);
        Broker.restart(how);
        queue.send("after");
        queue.receiver.complete(held);
        queue.expect("waiting", "after").forEach(queue.receiver::complete);
        queue.assertEmpty();
      }
    }
  }

  static void assertAbout(Duration fromNow, OffsetDateTime time) {
    var error = Duration.between(OffsetDateTime.now().plus(fromNow), time).abs();
    assertTrue(error.compareTo(Broker.PATIENCE) < 0, time + " is not " + fromNow + " from now");
  }
}
