package sdks;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import software.amazon.awssdk.auth.credentials.AwsBasicCredentials;
import software.amazon.awssdk.auth.credentials.StaticCredentialsProvider;
import software.amazon.awssdk.awscore.client.builder.AwsClientBuilder;
import software.amazon.awssdk.regions.Region;
import software.amazon.awssdk.services.sqs.SqsClient;
import software.amazon.awssdk.services.sqs.model.Message;
import software.amazon.awssdk.services.sqs.model.SendMessageRequest;
import software.amazon.awssdk.services.sqs.model.SendMessageResponse;

/** A new queue. The SDK itself checks the digest of each body and of its attributes. */
final class SqsQueue {
  static final SqsClient SQS = client(SqsClient.builder());

  final String name;
  final String url;

  static <B extends AwsClientBuilder<B, C>, C> C client(B builder) {
    var key = AwsBasicCredentials.create(Broker.KEY_NAME, Broker.KEY_SECRET);
    return builder
        .endpointOverride(Broker.URL)
        .region(Region.US_EAST_1)
        .credentialsProvider(StaticCredentialsProvider.create(key))
        .build();
  }

  SqsQueue() {
    this(Map.of());
  }

  SqsQueue(Map<String, String> attributes) {
    this(Broker.uniqueName() + (attributes.containsKey("FifoQueue") ? ".fifo" : ""), attributes);
  }

  SqsQueue(String name, Map<String, String> attributes) {
    this.name = name;
    url = SQS.createQueue(r -> r.queueName(name).attributesWithStrings(attributes)).queueUrl();
  }

  String attribute(String attribute) {
    var reply = SQS.getQueueAttributes(r -> r.queueUrl(url).attributeNamesWithStrings(attribute));
    return reply.attributesAsStrings().get(attribute);
  }

  SendMessageResponse send(String body) {
    return send(body, r -> {});
  }

  SendMessageResponse send(String body, Consumer<SendMessageRequest.Builder> options) {
    return SQS.sendMessage(r -> options.accept(r.queueUrl(url).messageBody(body)));
  }

  List<Message> receive(int waitSeconds) {
    return SQS.receiveMessage(
            r ->
                r.queueUrl(url)
                    .maxNumberOfMessages(10)
                    .waitTimeSeconds(waitSeconds)
                    .messageAttributeNames("All")
                    .messageSystemAttributeNamesWithStrings("All"))
        .messages();
  }

  /** Receives, and checks that exactly these bodies come. */
  List<Message> expect(String... bodies) {
    var messages = receive(bodies.length == 0 ? 0 : 20);
    assertEquals(List.of(bodies), messages.stream().map(Message::body).toList());
    return messages;
  }

  void delete(Message message) {
    SQS.deleteMessage(r -> r.queueUrl(url).receiptHandle(message.receiptHandle()));
  }

  void hide(Message message, int seconds) {
    SQS.changeMessageVisibility(
        r -> r.queueUrl(url).receiptHandle(message.receiptHandle()).visibilityTimeout(seconds));
  }
}
