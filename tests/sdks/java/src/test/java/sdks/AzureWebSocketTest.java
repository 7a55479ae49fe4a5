package sdks;

import com.azure.core.amqp.AmqpTransportType;
import com.azure.messaging.servicebus.ServiceBusMessage;
import org.junit.jupiter.api.Test;

class AzureWebSocketTest {
  @Test
  void azureWebSocket() {
    var clients = BusQueue.clients().transportType(AmqpTransportType.AMQP_WEB_SOCKETS);
    var body = "ab".repeat(100_000);
    try (var queue = new BusQueue();
        var sender = clients.sender().queueName(queue.name).buildClient();
        var receiver = clients.receiver().queueName(queue.name).buildClient()) {
      sender.sendMessage(new ServiceBusMessage(body));
      receiver.complete(BusQueue.expect(receiver, body).get(0));
      queue.assertEmpty();
    }
  }
}
