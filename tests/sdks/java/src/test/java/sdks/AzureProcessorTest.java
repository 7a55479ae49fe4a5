package sdks;

import static org.junit.jupiter.api.Assertions.assertEquals;

import com.azure.messaging.servicebus.ServiceBusMessage;
import com.azure.messaging.servicebus.administration.models.CreateQueueOptions;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

class AzureProcessorTest {
  private final LinkedBlockingQueue<String> seen = new LinkedBlockingQueue<>();

  @Test
  void processorGivesEachMessageItsOwnOutcome() throws Exception {
    try (var queue = new BusQueue(new CreateQueueOptions().setMaxDeliveryCount(1));
        var dead = queue.deadLetters();
        var processor =
            queue.clients.processor().queueName(queue.name).maxConcurrentCalls(10).disableAutoComplete()
                .processMessage(
                    context -> {
                      if (context.getMessage().getBody().toString().equals("good")) {
                        context.complete();
                      } else {
                        context.abandon();
                      }
                      seen.add("settled");
                    })
                .processError(context -> seen.add(context.getException().toString()))
                .buildProcessorClient()) {
      queue.sender.sendMessages(
          IntStream.range(0, 100).mapToObj(n -> new ServiceBusMessage(n % 2 == 0 ? "good" : "bad")).toList());
      processor.start();
      assertEquals(List.of("settled"), Broker.take(seen, 100).stream().distinct().toList());
      queue.assertEmpty();
      var bodies = dead.peekMessages(100).stream().map(message -> message.getBody().toString()).toList();
      assertEquals(IntStream.range(0, 50).mapToObj(n -> "bad").toList(), bodies);
    }
  }

  @Test
  void processorCarriesOnAfterARestart() throws Exception {
    try (var queue = new BusQueue();
        var processor =
            queue.clients.processor().queueName(queue.name).disableAutoComplete()
                .processMessage(
                    context -> {
                      context.complete();
                      seen.add(context.getMessage().getBody().toString());
                    })
                .processError(context -> {})
                .buildProcessorClient()) {
      processor.start();
      queue.send("before");
      assertEquals(List.of("before"), Broker.take(seen, 1));
      Broker.restart("stop");
      queue.send("after");
      assertEquals(List.of("after"), Broker.take(seen, 1));
    }
  }

  @Test
  void sessionProcessorKeepsEachSessionsOrder() throws Exception {
    var sessions = List.of("a", "b", "c");
    try (var queue = new BusQueue(new CreateQueueOptions().setSessionRequired(true));
        var processor =
            queue.clients.sessionProcessor().queueName(queue.name)
                .maxConcurrentSessions(2)
                .sessionIdleTimeout(Duration.ofSeconds(1))
                .processMessage(
                    context -> {
                      var message = context.getMessage();
                      if (message.getBody().toString().equals("1") && message.getDeliveryCount() == 0) {
                        throw new IllegalStateException("the first delivery fails on purpose");
                      }
                      seen.add(message.getSessionId() + message.getBody());
                    })
                .processError(context -> {})
                .buildProcessorClient()) {
      for (var id : sessions) {
        queue.sender.sendMessages(
            IntStream.range(0, 3).mapToObj(n -> new ServiceBusMessage("" + n).setSessionId(id)).toList());
      }
      processor.start();
      var handled = Broker.take(seen, 9);
      for (var id : sessions) {
        assertEquals(List.of(id + 0, id + 1, id + 2), handled.stream().filter(one -> one.startsWith(id)).toList());
      }
    }
  }
}
