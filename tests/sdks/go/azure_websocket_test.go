package sdks

import (
	"context"
	"net"
	"strings"
	"testing"

	bus "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
	"github.com/coder/websocket"
	"github.com/stretchr/testify/require"
)

func TestAzureWebSocket(t *testing.T) {
	queue, dialled := newBusQueue(t, admin.QueueProperties{}), false
	dial := func(ctx context.Context, args bus.NewWebSocketConnArgs) (net.Conn, error) {
		// The SDK always proposes wss.
		url := strings.Replace(args.Host, "wss://", "ws://", 1)
		socket, _, err := websocket.Dial(ctx, url, &websocket.DialOptions{Subprotocols: []string{"amqp"}})
		if err != nil {
			return nil, err
		}
		dialled = true
		return websocket.NetConn(context.Background(), socket, websocket.MessageBinary), nil
	}
	client := must(bus.NewClientFromConnectionString(connectionString, &bus.ClientOptions{NewWebSocketConn: dial}))
	body := strings.Repeat("ab", 100_000)
	require.NoError(t, must(client.NewSender(queue.name, nil)).SendMessage(queue.ctx, &bus.Message{Body: []byte(body)}, nil))
	receiver := must(client.NewReceiverForQueue(queue.name, nil))
	require.NoError(t, receiver.CompleteMessage(queue.ctx, expect(t, receiver, body)[0], nil))
	require.NoError(t, client.Close(queue.ctx))
	require.True(t, dialled)
	queue.requireEmpty(t)
}
