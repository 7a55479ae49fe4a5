package sdks;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.util.Map;
import org.junit.jupiter.api.Test;
import software.amazon.awssdk.services.sns.SnsClient;
import software.amazon.awssdk.services.sns.model.MessageAttributeValue;
import software.amazon.awssdk.services.sns.model.NotFoundException;
import software.amazon.awssdk.services.sns.model.PublishBatchRequestEntry;

class AwsTopicsTest {
  static final SnsClient SNS = SqsQueue.client(SnsClient.builder());

  @Test
  void awsTopics() throws Exception {
    var topic = SNS.createTopic(r -> r.name(Broker.uniqueName())).topicArn();
    var wrapped = new SqsQueue();
    var raw = new SqsQueue();
    var everything = subscribe(topic, wrapped, Map.of());
    subscribe(topic, raw, Map.of("RawMessageDelivery", "true", "FilterPolicy", "{\"n\":[{\"numeric\":[\">\",5]}]}"));

    var published = SNS.publish(r -> r.topicArn(topic).message("é <&>").messageAttributes(number("1")));
    var envelope = new ObjectMapper().readTree(wrapped.receive(0).get(0).body());
    assertEquals(published.messageId(), envelope.get("MessageId").asText());
    assertEquals(topic, envelope.get("TopicArn").asText());
    assertEquals("é <&>", envelope.get("Message").asText());

    SNS.unsubscribe(r -> r.subscriptionArn(everything));
    var batch = SNS.publishBatch(r -> r.topicArn(topic).publishBatchRequestEntries(entry("small", "2"), entry("large", "9")));
    assertEquals(2, batch.successful().size());
    assertEquals("9", raw.expect("large").get(0).messageAttributes().get("n").stringValue());
    wrapped.expect();

    assertEquals(1, SNS.listSubscriptionsByTopic(r -> r.topicArn(topic)).subscriptions().size());
    SNS.deleteTopic(r -> r.topicArn(topic));
    assertThrows(NotFoundException.class, () -> SNS.getTopicAttributes(r -> r.topicArn(topic)));
  }

  static String subscribe(String topic, SqsQueue queue, Map<String, String> attributes) {
    var arn = queue.attribute("QueueArn");
    return SNS.subscribe(r -> r.topicArn(topic).protocol("sqs").endpoint(arn).attributes(attributes)).subscriptionArn();
  }

  private static PublishBatchRequestEntry entry(String body, String n) {
    return PublishBatchRequestEntry.builder().id(body).message(body).messageAttributes(number(n)).build();
  }

  static Map<String, MessageAttributeValue> number(String n) {
    return Map.of("n", MessageAttributeValue.builder().dataType("Number").stringValue(n).build());
  }
}
