package sdks

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/to"
	bus "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
	"github.com/Azure/go-amqp"
	"github.com/stretchr/testify/require"
)

var connectionString = setting("SERVICEBUS_CONNECTION_STRING")

// busQueue is a new queue, with a client of its own. Links open when they are first used.
type busQueue struct {
	ctx      context.Context
	name     string
	client   *bus.Client
	sender   *bus.Sender
	receiver *bus.Receiver
}

func newBusClient(t *testing.T) *bus.Client {
	retries := bus.RetryOptions{RetryDelay: 100 * time.Millisecond, MaxRetryDelay: time.Second}
	client := must(bus.NewClientFromConnectionString(connectionString, &bus.ClientOptions{RetryOptions: retries}))
	t.Cleanup(func() { require.NoError(t, client.Close(context.Background())) })
	return client
}

func newBusQueue(t *testing.T, properties admin.QueueProperties) busQueue {
	ctx, name, client := deadline(t), uniqueName(), newBusClient(t)
	must(adminClient.CreateQueue(ctx, name, &admin.CreateQueueOptions{Properties: &properties}))
	return busQueue{ctx, name, client, must(client.NewSender(name, nil)), must(client.NewReceiverForQueue(name, nil))}
}

func (q busQueue) send(t *testing.T, message bus.Message, bodies ...string) {
	for _, body := range bodies {
		message.Body = []byte(body)
		require.NoError(t, q.sender.SendMessage(q.ctx, &message, nil))
	}
}

func (q busQueue) requireEmpty(t *testing.T) {
	t.Helper()
	require.Empty(t, must(q.receiver.PeekMessages(q.ctx, 1, &bus.PeekMessagesOptions{FromSequenceNumber: to.Ptr[int64](0)})))
}

type anyReceiver interface {
	ReceiveMessages(context.Context, int, *bus.ReceiveMessagesOptions) ([]*bus.ReceivedMessage, error)
}

// expect receives as many messages as there are bodies, and checks that they have those bodies.
func expect(t *testing.T, receiver anyReceiver, bodies ...string) []*bus.ReceivedMessage {
	t.Helper()
	var messages []*bus.ReceivedMessage
	for ctx := deadline(t); len(messages) < len(bodies); {
		more, err := receiver.ReceiveMessages(ctx, len(bodies)-len(messages), nil)
		require.NoError(t, err)
		messages = append(messages, more...)
	}
	for i, message := range messages {
		require.Equal(t, bodies[i], string(message.Body))
	}
	return messages
}

func requireCode(t *testing.T, code bus.Code, err error) {
	t.Helper()
	var refusal *bus.Error
	require.ErrorAs(t, err, &refusal)
	require.Equal(t, code, refusal.Code)
}

func TestAzureSend(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{RequiresDuplicateDetection: to.Ptr(true)})
	large := string(bytes.Repeat([]byte{0xfe}, 200_000))
	queue.send(t, bus.Message{MessageID: to.Ptr("once")}, "a", "a copy")
	queue.send(t, bus.Message{}, large)
	first := expect(t, queue.receiver, "a", large)[0]
	require.EqualValues(t, 1, *first.SequenceNumber)
	require.EqualValues(t, 1, first.DeliveryCount)
	require.WithinDuration(t, time.Now(), *first.EnqueuedTime, patience)

	require.ErrorIs(t, queue.sender.SendMessage(queue.ctx, &bus.Message{Body: make([]byte, 300_000)}, nil), bus.ErrMessageTooLarge)
	requireCode(t, bus.CodeNotFound, must(queue.client.NewSender("missing", nil)).SendMessage(queue.ctx, &bus.Message{}, nil))
}

func TestAzureBatch(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{})
	batch := must(queue.sender.NewMessageBatch(queue.ctx, nil))
	var bodies []string
	for {
		body := bytes.Repeat([]byte{byte(len(bodies))}, 2000)
		if err := batch.AddMessage(&bus.Message{Body: body}, nil); err != nil {
			require.ErrorIs(t, err, bus.ErrMessageTooLarge)
			break
		}
		bodies = append(bodies, string(body))
	}
	require.Greater(t, len(bodies), 100)
	require.NoError(t, queue.sender.SendMessageBatch(queue.ctx, batch, nil))
	expect(t, must(queue.client.NewReceiverForQueue(queue.name, &bus.ReceiverOptions{ReceiveMode: bus.ReceiveModeReceiveAndDelete})), bodies...)
	queue.requireEmpty(t)
}

func TestAzureProperties(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{})
	sent := bus.Message{
		Body: []byte("a"), MessageID: to.Ptr("id"), CorrelationID: to.Ptr("correlation"), Subject: to.Ptr("é"),
		ContentType: to.Ptr("text/plain"), To: to.Ptr("to"), ReplyTo: to.Ptr("reply"), ReplyToSessionID: to.Ptr("session"),
		PartitionKey: to.Ptr("key"), TimeToLive: to.Ptr(time.Hour),
		ApplicationProperties: map[string]any{
			"string": "é", "bool": true, "nil": nil, "bytes": []byte{0, 255}, "uuid": amqp.UUID{1, 2},
			"int8": int8(-8), "int16": int16(-16), "int32": int32(-32), "int64": int64(-1 << 62),
			"uint8": uint8(8), "uint16": uint16(16), "uint32": uint32(32), "uint64": uint64(1 << 63),
			"float32": float32(1.5), "float64": 0.1, "time": time.UnixMilli(5000),
		},
	}
	queue.send(t, sent, "a")
	require.Equal(t, &sent, expect(t, queue.receiver, "a")[0].Message())
}

func TestAzureTimeToLive(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{DeadLetteringOnMessageExpiration: to.Ptr(true)})
	queue.send(t, bus.Message{TimeToLive: to.Ptr(time.Hour)}, "brief")
	queue.send(t, bus.Message{}, "lasting")
	advance(t, time.Hour)
	lasting := expect(t, queue.receiver, "lasting")[0]
	require.Greater(t, *lasting.TimeToLive, 49*24*time.Hour)
	dead := must(queue.client.NewReceiverForQueue(queue.name, &bus.ReceiverOptions{SubQueue: bus.SubQueueDeadLetter}))
	require.Equal(t, "TTLExpiredException", *expect(t, dead, "brief")[0].DeadLetterReason)

	// A message that had no time to live must not gain one by being sent again.
	require.NoError(t, queue.receiver.CompleteMessage(queue.ctx, lasting, nil))
	queue.send(t, *lasting.Message(), "again")
	advance(t, 60*24*time.Hour)
	require.Len(t, must(queue.receiver.PeekMessages(queue.ctx, 5, nil)), 1)
}

func TestAzureLocks(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{LockDuration: to.Ptr("PT5M")})
	queue.send(t, bus.Message{}, "a")
	message := expect(t, queue.receiver, "a")[0]
	for range 2 {
		advance(t, 3*time.Minute)
		require.NoError(t, queue.receiver.RenewMessageLock(queue.ctx, message, nil))
		require.WithinDuration(t, time.Now().Add(5*time.Minute), *message.LockedUntil, patience)
	}
	advance(t, 5*time.Minute)
	requireCode(t, bus.CodeLockLost, queue.receiver.RenewMessageLock(queue.ctx, message, nil))
	requireCode(t, bus.CodeLockLost, queue.receiver.CompleteMessage(queue.ctx, message, nil))
	require.EqualValues(t, 2, expect(t, queue.receiver, "a")[0].DeliveryCount)
}

func TestAzureSettlement(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{})
	queue.send(t, bus.Message{}, "a")
	changes := map[string]any{"attempt": "two"}
	options := &bus.AbandonMessageOptions{PropertiesToModify: changes}
	require.NoError(t, queue.receiver.AbandonMessage(queue.ctx, expect(t, queue.receiver, "a")[0], options))
	again := expect(t, queue.receiver, "a")[0]
	require.Equal(t, changes, again.ApplicationProperties)
	require.EqualValues(t, 2, again.DeliveryCount)
	require.NoError(t, queue.receiver.CompleteMessage(queue.ctx, again, nil))
	queue.requireEmpty(t)
}

func TestAzureDeadLetters(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{MaxDeliveryCount: to.Ptr[int32](1)})
	queue.send(t, bus.Message{}, "refused", "unexplained", "poison")
	messages := expect(t, queue.receiver, "refused", "unexplained", "poison")
	require.NoError(t, queue.receiver.DeadLetterMessage(queue.ctx, messages[0], &bus.DeadLetterOptions{
		Reason: to.Ptr("why"), ErrorDescription: to.Ptr("how"), PropertiesToModify: map[string]any{"extra": int64(1)},
	}))
	require.NoError(t, queue.receiver.DeadLetterMessage(queue.ctx, messages[1], nil))
	require.NoError(t, queue.receiver.AbandonMessage(queue.ctx, messages[2], nil))

	receiver := must(queue.client.NewReceiverForQueue(queue.name, &bus.ReceiverOptions{SubQueue: bus.SubQueueDeadLetter}))
	dead := expect(t, receiver, "refused", "unexplained", "poison")
	require.Equal(t, []any{"why", "how", int64(1)}, []any{*dead[0].DeadLetterReason, *dead[0].DeadLetterErrorDescription, dead[0].ApplicationProperties["extra"]})
	require.Equal(t, "MaxDeliveryCountExceeded", *dead[2].DeadLetterReason)
	require.NoError(t, receiver.CompleteMessage(queue.ctx, dead[0], nil))
}

func TestAzureSessions(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{RequiresSession: to.Ptr(true), LockDuration: to.Ptr("PT5M")})
	ctx := queue.ctx
	queue.send(t, bus.Message{SessionID: to.Ptr("one")}, "a", "b")
	session := must(queue.client.AcceptNextSessionForQueue(ctx, queue.name, nil))
	require.Equal(t, "one", session.SessionID())
	require.WithinDuration(t, time.Now().Add(5*time.Minute), session.LockedUntil(), patience)
	_, err := queue.client.AcceptSessionForQueue(ctx, queue.name, "one", nil)
	require.ErrorContains(t, err, "session-cannot-be-locked")
	require.Nil(t, must(session.GetSessionState(ctx, nil)))
	require.NoError(t, session.SetSessionState(ctx, []byte{0, 255}, nil))

	first := expect(t, session, "a")[0]
	require.Equal(t, 9999, first.LockedUntil.UTC().Year())
	advance(t, 3*time.Minute)
	require.NoError(t, session.RenewSessionLock(ctx, nil))
	advance(t, 3*time.Minute)
	require.NoError(t, session.CompleteMessage(ctx, first, nil))
	require.NoError(t, session.Close(ctx))

	resumed := must(queue.client.AcceptSessionForQueue(ctx, queue.name, "one", nil))
	require.Equal(t, []byte{0, 255}, must(resumed.GetSessionState(ctx, nil)))
	require.NoError(t, resumed.SetSessionState(ctx, nil, nil))
	require.Nil(t, must(resumed.GetSessionState(ctx, nil)))
	expect(t, resumed, "b")
	advance(t, 5*time.Minute)
	successor := must(newBusClient(t).AcceptNextSessionForQueue(ctx, queue.name, nil))
	require.EqualValues(t, 2, expect(t, successor, "b")[0].DeliveryCount)
}

func TestAzureScheduling(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{})
	due := time.Now().Add(time.Hour)
	numbers := must(queue.sender.ScheduleMessages(queue.ctx, []*bus.Message{{Body: []byte("cancelled")}, {Body: []byte("later")}}, due, nil))
	require.NoError(t, queue.sender.CancelScheduledMessages(queue.ctx, numbers[:1], nil))
	peeked := must(queue.receiver.PeekMessages(queue.ctx, 5, nil))
	require.Len(t, peeked, 1)
	require.Equal(t, bus.MessageStateScheduled, peeked[0].State)
	require.WithinDuration(t, due, *peeked[0].ScheduledEnqueueTime, time.Second)
	queue.send(t, bus.Message{}, "now")
	require.NoError(t, queue.receiver.CompleteMessage(queue.ctx, expect(t, queue.receiver, "now")[0], nil))
	advance(t, time.Hour)
	expect(t, queue.receiver, "later")
}

func TestAzureDeferral(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{})
	queue.send(t, bus.Message{}, "a", "b")
	var numbers []int64
	for _, message := range expect(t, queue.receiver, "a", "b") {
		require.NoError(t, queue.receiver.DeferMessage(queue.ctx, message, nil))
		numbers = append(numbers, *message.SequenceNumber)
	}
	deferred := must(queue.receiver.ReceiveDeferredMessages(queue.ctx, numbers, nil))
	require.Equal(t, bus.MessageStateDeferred, deferred[0].State)
	require.NoError(t, queue.receiver.RenewMessageLock(queue.ctx, deferred[0], nil))
	require.NoError(t, queue.receiver.CompleteMessage(queue.ctx, deferred[0], nil))
	require.NoError(t, queue.receiver.DeadLetterMessage(queue.ctx, deferred[1], &bus.DeadLetterOptions{Reason: to.Ptr("why")}))
	queue.requireEmpty(t)
}

func TestAzureRestart(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{LockDuration: to.Ptr("PT5M")})
	for _, how := range []string{"stop", "kill"} {
		queue.send(t, bus.Message{}, "held", "waiting")
		held := expect(t, queue.receiver, "held")[0]
		restart(t, how)
		queue.send(t, bus.Message{}, "after")
		// The SDK would settle the message itself on its old connection, however often it retried.
		require.NoError(t, queue.receiver.CompleteMessage(queue.ctx, &bus.ReceivedMessage{LockToken: held.LockToken}, nil))
		for _, message := range expect(t, queue.receiver, "waiting", "after") {
			require.NoError(t, queue.receiver.CompleteMessage(queue.ctx, message, nil))
		}
		queue.requireEmpty(t)
	}
}
