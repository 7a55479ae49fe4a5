package sdks

import (
	"context"
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	snstypes "github.com/aws/aws-sdk-go-v2/service/sns/types"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"github.com/stretchr/testify/require"
)

var (
	awsConfig = aws.Config{
		Region:       "us-east-1",
		BaseEndpoint: &brokerURL,
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: keyName, SecretAccessKey: keySecret}, nil
		}),
	}
	sqsClient = sqs.NewFromConfig(awsConfig)
	snsClient = sns.NewFromConfig(awsConfig)
)

type sqsQueue struct {
	ctx context.Context
	url *string
}

func newSqsQueue(t *testing.T, attributes map[string]string) sqsQueue {
	ctx, name := deadline(t), uniqueName()
	if attributes["FifoQueue"] == "true" {
		name += ".fifo"
	}
	created := must(sqsClient.CreateQueue(ctx, &sqs.CreateQueueInput{QueueName: &name, Attributes: attributes}))
	return sqsQueue{ctx, created.QueueUrl}
}

func (q sqsQueue) attribute(name types.QueueAttributeName) string {
	input := &sqs.GetQueueAttributesInput{QueueUrl: q.url, AttributeNames: []types.QueueAttributeName{name}}
	return must(sqsClient.GetQueueAttributes(q.ctx, input)).Attributes[string(name)]
}

func (q sqsQueue) send(body string, input sqs.SendMessageInput) *sqs.SendMessageOutput {
	input.QueueUrl, input.MessageBody = q.url, &body
	return must(sqsClient.SendMessage(q.ctx, &input))
}

func (q sqsQueue) receive() []types.Message {
	return must(sqsClient.ReceiveMessage(q.ctx, &sqs.ReceiveMessageInput{
		QueueUrl:                    q.url,
		MaxNumberOfMessages:         10,
		MessageAttributeNames:       []string{"All"},
		MessageSystemAttributeNames: []types.MessageSystemAttributeName{"All"},
	})).Messages
}

// expect receives, and checks that exactly these bodies come.
func (q sqsQueue) expect(t *testing.T, bodies ...string) []types.Message {
	t.Helper()
	messages := q.receive()
	var got []string
	for _, message := range messages {
		got = append(got, *message.Body)
	}
	require.Equal(t, bodies, got)
	return messages
}

func (q sqsQueue) delete(message types.Message) {
	must(sqsClient.DeleteMessage(q.ctx, &sqs.DeleteMessageInput{QueueUrl: q.url, ReceiptHandle: message.ReceiptHandle}))
}

func (q sqsQueue) hide(message types.Message, seconds int32) {
	must(sqsClient.ChangeMessageVisibility(q.ctx, &sqs.ChangeMessageVisibilityInput{
		QueueUrl: q.url, ReceiptHandle: message.ReceiptHandle, VisibilityTimeout: seconds,
	}))
}

func TestAwsSend(t *testing.T) {
	queue := newSqsQueue(t, nil)
	sent := queue.send("é <&> 😀", sqs.SendMessageInput{})
	require.Equal(t, sent.MessageId, queue.expect(t, "é <&> 😀")[0].MessageId)
}

func TestAwsBatch(t *testing.T) {
	queue := newSqsQueue(t, nil)
	sent := must(sqsClient.SendMessageBatch(queue.ctx, &sqs.SendMessageBatchInput{
		QueueUrl: queue.url,
		Entries: []types.SendMessageBatchRequestEntry{
			{Id: aws.String("a"), MessageBody: aws.String("a")},
			{Id: aws.String("bad"), MessageBody: aws.String("\x00")},
			{Id: aws.String("b"), MessageBody: aws.String("b")},
		},
	}))
	require.Len(t, sent.Failed, 1)
	require.Equal(t, "bad", *sent.Failed[0].Id)
	deletion := &sqs.DeleteMessageBatchInput{QueueUrl: queue.url}
	for _, message := range queue.expect(t, "a", "b") {
		entry := types.DeleteMessageBatchRequestEntry{Id: message.Body, ReceiptHandle: message.ReceiptHandle}
		deletion.Entries = append(deletion.Entries, entry)
	}
	require.Len(t, must(sqsClient.DeleteMessageBatch(queue.ctx, deletion)).Successful, 2)
	require.Equal(t, "0", queue.attribute("ApproximateNumberOfMessagesNotVisible"))
}

func TestAwsProperties(t *testing.T) {
	queue := newSqsQueue(t, nil)
	attributes := map[string]types.MessageAttributeValue{
		"text":     {DataType: aws.String("String"), StringValue: aws.String("é")},
		"number":   {DataType: aws.String("Number"), StringValue: aws.String("-1.5")},
		"labelled": {DataType: aws.String("Number.int"), StringValue: aws.String("7")},
		"bytes":    {DataType: aws.String("Binary"), BinaryValue: []byte{0, 255}},
	}
	queue.send("a", sqs.SendMessageInput{MessageAttributes: attributes})
	require.Equal(t, attributes, queue.expect(t, "a")[0].MessageAttributes)
}

func TestAwsLocks(t *testing.T) {
	queue := newSqsQueue(t, map[string]string{"VisibilityTimeout": "100"})
	queue.send("a", sqs.SendMessageInput{})
	queue.hide(queue.expect(t, "a")[0], 300)
	advance(t, 200*time.Second)
	queue.expect(t)
	advance(t, 100*time.Second)
	require.Equal(t, "2", queue.expect(t, "a")[0].Attributes["ApproximateReceiveCount"])
}

func TestAwsSettlement(t *testing.T) {
	queue := newSqsQueue(t, nil)
	queue.send("a", sqs.SendMessageInput{})
	queue.hide(queue.expect(t, "a")[0], 0)
	queue.delete(queue.expect(t, "a")[0])
	advance(t, time.Minute)
	queue.expect(t)
	_, err := sqsClient.DeleteMessage(queue.ctx, &sqs.DeleteMessageInput{QueueUrl: queue.url, ReceiptHandle: aws.String("x")})
	require.ErrorAs(t, err, new(*types.ReceiptHandleIsInvalid))
}

func TestAwsDeadLetters(t *testing.T) {
	dead := newSqsQueue(t, nil)
	policy := fmt.Sprintf(`{"deadLetterTargetArn":%q,"maxReceiveCount":1}`, dead.attribute("QueueArn"))
	queue := newSqsQueue(t, map[string]string{"RedrivePolicy": policy})
	queue.send("poison", sqs.SendMessageInput{})
	queue.hide(queue.expect(t, "poison")[0], 0)
	queue.expect(t)
	moved := must(sqsClient.ReceiveMessage(dead.ctx, &sqs.ReceiveMessageInput{
		QueueUrl: dead.url, WaitTimeSeconds: 20, MessageSystemAttributeNames: []types.MessageSystemAttributeName{"All"},
	})).Messages
	require.Len(t, moved, 1)
	require.Equal(t, queue.attribute("QueueArn"), moved[0].Attributes["DeadLetterQueueSourceArn"])
}

func TestAwsSessions(t *testing.T) {
	queue := newSqsQueue(t, map[string]string{"FifoQueue": "true", "ContentBasedDeduplication": "true"})
	inGroup := sqs.SendMessageInput{MessageGroupId: aws.String("g")}
	queue.send("a", inGroup)
	first := queue.expect(t, "a")[0]
	require.Equal(t, "g", first.Attributes["MessageGroupId"])
	queue.send("a", inGroup)
	queue.send("b", inGroup)
	queue.expect(t)
	queue.delete(first)
	queue.expect(t, "b")
}

func TestAwsScheduling(t *testing.T) {
	queue := newSqsQueue(t, nil)
	queue.send("later", sqs.SendMessageInput{DelaySeconds: 900})
	queue.expect(t)
	advance(t, 900*time.Second)
	queue.expect(t, "later")
}

func TestAwsTopics(t *testing.T) {
	ctx, wrapped, raw := deadline(t), newSqsQueue(t, nil), newSqsQueue(t, nil)
	topic := must(snsClient.CreateTopic(ctx, &sns.CreateTopicInput{Name: aws.String(uniqueName())})).TopicArn
	subscribe := func(queue sqsQueue, attributes map[string]string) *string {
		return must(snsClient.Subscribe(ctx, &sns.SubscribeInput{
			TopicArn: topic, Protocol: aws.String("sqs"), Endpoint: aws.String(queue.attribute("QueueArn")), Attributes: attributes,
		})).SubscriptionArn
	}
	everything := subscribe(wrapped, nil)
	subscribe(raw, map[string]string{"RawMessageDelivery": "true", "FilterPolicy": `{"n":[{"numeric":[">",5]}]}`})
	number := func(n string) map[string]snstypes.MessageAttributeValue {
		return map[string]snstypes.MessageAttributeValue{"n": {DataType: aws.String("Number"), StringValue: &n}}
	}

	published := must(snsClient.Publish(ctx, &sns.PublishInput{TopicArn: topic, Message: aws.String("é <&>"), MessageAttributes: number("1")}))
	var envelope struct{ MessageId, TopicArn, Message string }
	require.NoError(t, json.Unmarshal([]byte(*wrapped.receive()[0].Body), &envelope))
	require.Equal(t, []string{*published.MessageId, *topic, "é <&>"}, []string{envelope.MessageId, envelope.TopicArn, envelope.Message})

	must(snsClient.Unsubscribe(ctx, &sns.UnsubscribeInput{SubscriptionArn: everything}))
	batch := must(snsClient.PublishBatch(ctx, &sns.PublishBatchInput{
		TopicArn: topic,
		PublishBatchRequestEntries: []snstypes.PublishBatchRequestEntry{
			{Id: aws.String("a"), Message: aws.String("small"), MessageAttributes: number("2")},
			{Id: aws.String("b"), Message: aws.String("large"), MessageAttributes: number("9")},
		},
	}))
	require.Len(t, batch.Successful, 2)
	require.Equal(t, "9", *raw.expect(t, "large")[0].MessageAttributes["n"].StringValue)
	wrapped.expect(t)

	require.Len(t, must(snsClient.ListSubscriptionsByTopic(ctx, &sns.ListSubscriptionsByTopicInput{TopicArn: topic})).Subscriptions, 1)
	must(snsClient.DeleteTopic(ctx, &sns.DeleteTopicInput{TopicArn: topic}))
	_, err := snsClient.GetTopicAttributes(ctx, &sns.GetTopicAttributesInput{TopicArn: topic})
	require.ErrorAs(t, err, new(*snstypes.NotFoundException))
}

func TestAwsAdministration(t *testing.T) {
	queue, other := newSqsQueue(t, nil), newSqsQueue(t, nil)
	ctx, tags := queue.ctx, map[string]string{"team": "é"}
	must(sqsClient.SetQueueAttributes(ctx, &sqs.SetQueueAttributesInput{QueueUrl: queue.url, Attributes: map[string]string{"VisibilityTimeout": "45"}}))
	require.Equal(t, "45", queue.attribute("VisibilityTimeout"))
	must(sqsClient.TagQueue(ctx, &sqs.TagQueueInput{QueueUrl: queue.url, Tags: tags}))
	require.Equal(t, tags, must(sqsClient.ListQueueTags(ctx, &sqs.ListQueueTagsInput{QueueUrl: queue.url})).Tags)

	var listed []string
	for pages := sqs.NewListQueuesPaginator(sqsClient, &sqs.ListQueuesInput{MaxResults: aws.Int32(1)}); pages.HasMorePages(); {
		listed = append(listed, must(pages.NextPage(ctx)).QueueUrls...)
	}
	require.Subset(t, listed, []string{*queue.url, *other.url})

	queue.send("a", sqs.SendMessageInput{})
	must(sqsClient.PurgeQueue(ctx, &sqs.PurgeQueueInput{QueueUrl: queue.url}))
	queue.expect(t)
	must(sqsClient.DeleteQueue(ctx, &sqs.DeleteQueueInput{QueueUrl: queue.url}))
	_, err := sqsClient.PurgeQueue(ctx, &sqs.PurgeQueueInput{QueueUrl: queue.url})
	require.ErrorAs(t, err, new(*types.QueueDoesNotExist))
}

func TestAwsRestart(t *testing.T) {
	queue := newSqsQueue(t, map[string]string{"VisibilityTimeout": "600"})
	queue.send("held", sqs.SendMessageInput{})
	held := queue.expect(t, "held")[0]
	queue.send("waiting", sqs.SendMessageInput{})
	restart(t, "kill")
	queue.delete(held)
	advance(t, 600*time.Second)
	queue.expect(t, "waiting")
}
