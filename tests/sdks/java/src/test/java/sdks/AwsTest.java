package sdks;

import static java.time.Duration.ofSeconds;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static sdks.SqsQueue.SQS;

import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import software.amazon.awssdk.core.SdkBytes;
import software.amazon.awssdk.services.sqs.model.DeleteMessageBatchRequestEntry;
import software.amazon.awssdk.services.sqs.model.MessageAttributeValue;
import software.amazon.awssdk.services.sqs.model.QueueDoesNotExistException;
import software.amazon.awssdk.services.sqs.model.ReceiptHandleIsInvalidException;
import software.amazon.awssdk.services.sqs.model.SendMessageBatchRequestEntry;

class AwsTest {
  @Test
  void awsSend() {
    var queue = new SqsQueue();
    var sent = queue.send("é <&> 😀");
    assertEquals(sent.messageId(), queue.expect("é <&> 😀").get(0).messageId());
  }

  @Test
  void awsBatch() {
    var queue = new SqsQueue();
    var entries = List.of(entry("a", "a"), entry("bad", "\0"), entry("b", "b"));
    var sent = SQS.sendMessageBatch(r -> r.queueUrl(queue.url).entries(entries));
    assertEquals(List.of("bad"), sent.failed().stream().map(failure -> failure.id()).toList());
    var deletion = DeleteMessageBatchRequestEntry.builder();
    var deletions =
        queue.expect("a", "b").stream()
            .map(message -> deletion.id(message.body()).receiptHandle(message.receiptHandle()).build())
            .toList();
    assertEquals(2, SQS.deleteMessageBatch(r -> r.queueUrl(queue.url).entries(deletions)).successful().size());
    assertEquals("0", queue.attribute("ApproximateNumberOfMessagesNotVisible"));
  }

  @Test
  void awsProperties() {
    var queue = new SqsQueue();
    var bytes = SdkBytes.fromByteArray(new byte[] {0, -1});
    var attributes =
        Map.of(
            "text", attribute("String", "é"),
            "number", attribute("Number", "-1.5"),
            "labelled", attribute("Number.int", "7"),
            "bytes", MessageAttributeValue.builder().dataType("Binary").binaryValue(bytes).build());
    queue.send("a", r -> r.messageAttributes(attributes));
    assertEquals(attributes, queue.expect("a").get(0).messageAttributes());
  }

  @Test
  void awsLocks() {
    var queue = new SqsQueue(Map.of("VisibilityTimeout", "100"));
    queue.send("a");
    queue.hide(queue.expect("a").get(0), 300);
    Broker.advance(ofSeconds(200));
    queue.expect();
    Broker.advance(ofSeconds(100));
    assertEquals("2", queue.expect("a").get(0).attributesAsStrings().get("ApproximateReceiveCount"));
  }

  @Test
  void awsSettlement() {
    var queue = new SqsQueue();
    queue.send("a");
    queue.hide(queue.expect("a").get(0), 0);
    queue.delete(queue.expect("a").get(0));
    Broker.advance(ofSeconds(60));
    queue.expect();
    assertThrows(
        ReceiptHandleIsInvalidException.class,
        () -> SQS.deleteMessage(r -> r.queueUrl(queue.url).receiptHandle("x")));
  }

  @Test
  void awsDeadLetters() {
    var dead = new SqsQueue();
    var policy = "{\"deadLetterTargetArn\":\"%s\",\"maxReceiveCount\":1}";
    var queue = new SqsQueue(Map.of("RedrivePolicy", policy.formatted(dead.attribute("QueueArn"))));
    queue.send("poison");
    queue.hide(queue.expect("poison").get(0), 0);
    queue.expect();
    var moved = dead.expect("poison").get(0).attributesAsStrings();
    assertEquals(queue.attribute("QueueArn"), moved.get("DeadLetterQueueSourceArn"));
  }

  @Test
  void awsSessions() {
    var queue = new SqsQueue(Map.of("FifoQueue", "true", "ContentBasedDeduplication", "true"));
    queue.send("a", r -> r.messageGroupId("g"));
    var first = queue.expect("a").get(0);
    assertEquals("g", first.attributesAsStrings().get("MessageGroupId"));
    queue.send("a", r -> r.messageGroupId("g"));
    queue.send("b", r -> r.messageGroupId("g"));
    queue.expect();
    queue.delete(first);
    queue.expect("b");
  }

  @Test
  void awsScheduling() {
    var queue = new SqsQueue();
    queue.send("later", r -> r.delaySeconds(900));
    queue.expect();
    Broker.advance(ofSeconds(900));
    queue.expect("later");
  }

  @Test
  void awsAdministration() {
    var queue = new SqsQueue();
    var other = new SqsQueue();
    SQS.setQueueAttributes(r -> r.queueUrl(queue.url).attributesWithStrings(Map.of("VisibilityTimeout", "45")));
    assertEquals("45", queue.attribute("VisibilityTimeout"));
    SQS.tagQueue(r -> r.queueUrl(queue.url).tags(Map.of("team", "é")));
    assertEquals(Map.of("team", "é"), SQS.listQueueTags(r -> r.queueUrl(queue.url)).tags());
    var listed = SQS.listQueuesPaginator(r -> r.maxResults(1)).queueUrls().stream().toList();
    assertTrue(listed.containsAll(List.of(queue.url, other.url)));

    queue.send("a");
    SQS.purgeQueue(r -> r.queueUrl(queue.url));
    queue.expect();
    SQS.deleteQueue(r -> r.queueUrl(queue.url));
    assertThrows(QueueDoesNotExistException.class, () -> SQS.getQueueUrl(r -> r.queueName(queue.name)));
  }

  @Test
  void awsRestart() {
    var queue = new SqsQueue(Map.of("VisibilityTimeout", "600"));
    queue.send("held");
    var held = queue.expect("held").get(0);
    queue.send("waiting");
    Broker.restart("kill");
    queue.delete(held);
    Broker.advance(ofSeconds(600));
    queue.expect("waiting");
  }

  private static SendMessageBatchRequestEntry entry(String id, String body) {
    return SendMessageBatchRequestEntry.builder().id(id).messageBody(body).build();
  }

  private static MessageAttributeValue attribute(String type, String value) {
    return MessageAttributeValue.builder().dataType(type).stringValue(value).build();
  }
}
