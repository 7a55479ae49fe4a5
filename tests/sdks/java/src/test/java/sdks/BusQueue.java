package sdks;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import com.azure.core.amqp.AmqpRetryOptions;
import com.azure.core.http.HttpPipelineCallContext;
import com.azure.core.http.policy.HttpPipelineSyncPolicy;
import com.azure.core.util.UrlBuilder;
import com.azure.messaging.servicebus.ServiceBusClientBuilder;
import com.azure.messaging.servicebus.ServiceBusClientBuilder.ServiceBusReceiverClientBuilder;
import com.azure.messaging.servicebus.ServiceBusException;
import com.azure.messaging.servicebus.ServiceBusFailureReason;
import com.azure.messaging.servicebus.ServiceBusMessage;
import com.azure.messaging.servicebus.ServiceBusReceivedMessage;
import com.azure.messaging.servicebus.ServiceBusReceiverClient;
import com.azure.messaging.servicebus.ServiceBusSenderClient;
import com.azure.messaging.servicebus.administration.ServiceBusAdministrationClient;
import com.azure.messaging.servicebus.administration.ServiceBusAdministrationClientBuilder;
import com.azure.messaging.servicebus.administration.models.CreateQueueOptions;
import com.azure.messaging.servicebus.models.SubQueue;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.function.Executable;

/** A new queue, with a connection of its own. Links open when they are first used. */
final class BusQueue implements AutoCloseable {
  static final String CONNECTION_STRING = Broker.setting("SERVICEBUS_CONNECTION_STRING");

  /** The builder drops the port and always uses HTTPS, so a policy puts the address right. */
  static final ServiceBusAdministrationClient ADMIN =
      new ServiceBusAdministrationClientBuilder()
          .connectionString(CONNECTION_STRING)
          .addPolicy(
              new HttpPipelineSyncPolicy() {
                @Override
                protected void beforeSendingRequest(HttpPipelineCallContext call) {
                  var url = UrlBuilder.parse(call.getHttpRequest().getUrl());
                  call.getHttpRequest().setUrl(url.setScheme("http").setPort(Broker.URL.getPort()).toString());
                }
              })
          .buildClient();

  final String name = Broker.uniqueName();
  final ServiceBusClientBuilder clients = clients();
  final ServiceBusSenderClient sender = clients.sender().queueName(name).buildClient();
  final ServiceBusReceiverClient receiver = receivers().buildClient();

  static ServiceBusClientBuilder clients() {
    var retries = new AmqpRetryOptions().setDelay(Duration.ofMillis(100)).setMaxRetries(8);
    return new ServiceBusClientBuilder().connectionString(CONNECTION_STRING).retryOptions(retries);
  }

  BusQueue() {
    this(new CreateQueueOptions());
  }

  BusQueue(CreateQueueOptions options) {
    ADMIN.createQueue(name, options);
  }

  ServiceBusReceiverClientBuilder receivers() {
    return clients.receiver().queueName(name).maxAutoLockRenewDuration(Duration.ZERO);
  }

  ServiceBusReceiverClient deadLetters() {
    return receivers().subQueue(SubQueue.DEAD_LETTER_QUEUE).buildClient();
  }

  void send(String... bodies) {
    for (var body : bodies) {
      sender.sendMessage(new ServiceBusMessage(body));
    }
  }

  List<ServiceBusReceivedMessage> expect(String... bodies) {
    return expect(receiver, bodies);
  }

  /** Receives as many messages as there are bodies, and checks that they have those bodies. */
  static List<ServiceBusReceivedMessage> expect(ServiceBusReceiverClient from, String... bodies) {
    var messages = new ArrayList<ServiceBusReceivedMessage>();
    for (int before = -1; before < messages.size() && messages.size() < bodies.length; ) {
      before = messages.size();
      from.receiveMessages(bodies.length - before, Broker.PATIENCE).forEach(messages::add);
    }
    assertEquals(List.of(bodies), messages.stream().map(m -> m.getBody().toString()).toList());
    return messages;
  }

  void assertEmpty() {
    assertNull(receiver.peekMessage(0));
  }

  static void assertRefused(ServiceBusFailureReason reason, Executable call) {
    assertEquals(reason, assertThrows(ServiceBusException.class, call).getReason());
  }

  @Override
  public void close() {
    receiver.close();
    sender.close();
  }
}
