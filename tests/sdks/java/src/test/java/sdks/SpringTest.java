package sdks;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static sdks.AwsTopicsTest.SNS;

import com.azure.messaging.servicebus.ServiceBusMessage;
import io.awspring.cloud.sqs.annotation.SqsListener;
import io.awspring.cloud.sqs.config.SqsBootstrapConfiguration;
import io.awspring.cloud.sqs.config.SqsMessageListenerContainerFactory;
import io.awspring.cloud.sqs.listener.Visibility;
import io.awspring.cloud.sqs.operations.SqsTemplate;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.junit.jupiter.api.Test;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Import;
import org.springframework.messaging.handler.annotation.Header;
import software.amazon.awssdk.services.sqs.SqsAsyncClient;

class SpringTest {
  record Order(String via) {}

  @Import(SqsBootstrapConfiguration.class)
  static class Listener {
    static final String QUEUE = "spring-orders";
    final BlockingQueue<String> seen = new LinkedBlockingQueue<>();

    @SqsListener(QUEUE)
    void onOrder(
        Order order,
        @Header("n") Number n,
        @Header("Sqs_Msa_ApproximateReceiveCount") int deliveries,
        Visibility visibility) {
      if (order.via().equals("retry") && deliveries == 1) {
        visibility.changeTo(0);
        throw new IllegalStateException("the first delivery fails on purpose");
      }
      seen.add(order.via() + " " + n.intValue());
    }
  }

  @Test
  void springListenerGetsMessagesFromEveryProtocol() throws Exception {
    var queue = new SqsQueue(Listener.QUEUE, Map.of());
    var listener = new Listener();
    try (var sqs = SqsQueue.client(SqsAsyncClient.builder());
        var spring = new AnnotationConfigApplicationContext();
        var azure = BusQueue.clients().sender().queueName(queue.name).buildClient()) {
      var factory =
          SqsMessageListenerContainerFactory.builder()
              .sqsAsyncClient(sqs)
              .configure(options -> options.pollTimeout(Duration.ofSeconds(1)))
              .build();
      spring.registerBean("defaultSqsListenerContainerFactory", SqsMessageListenerContainerFactory.class, () -> factory);
      spring.registerBean(Listener.class, () -> listener);
      spring.refresh();

      var template = SqsTemplate.newSyncTemplate(sqs);
      template.send(to -> to.queue(queue.name).payload(new Order("template")).header("n", 1));
      template.send(to -> to.queue(queue.name).payload(new Order("retry")).header("n", 2));

      var message = new ServiceBusMessage("{\"via\":\"azure\"}").setMessageId("not-a-uuid").setSubject("s");
      message.getApplicationProperties().putAll(Map.of("n", 3, "flag", true, "real", 0.5));
      azure.sendMessage(message);

      Broker.post(
          Broker.URL + "/v1/queues/" + queue.name + "/send-batch",
          "{\"messages\":[{\"body\":\"{\\\"via\\\":\\\"native\\\"}\",\"properties\":{\"n\":4}}]}");

      var topic = SNS.createTopic(r -> r.name(Broker.uniqueName())).topicArn();
      AwsTopicsTest.subscribe(topic, queue, Map.of("RawMessageDelivery", "true"));
      SNS.publish(r -> r.topicArn(topic).message("{\"via\":\"sns\"}").messageAttributes(AwsTopicsTest.number("5")));

      assertEquals(
          List.of("azure 3", "native 4", "retry 2", "sns 5", "template 1"),
          Broker.take(listener.seen, 5).stream().sorted().toList());
    }
    assertEquals("0", queue.attribute("ApproximateNumberOfMessages"));
    assertEquals("0", queue.attribute("ApproximateNumberOfMessagesNotVisible"));
  }
}
