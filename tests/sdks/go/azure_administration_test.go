package sdks

import (
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/to"
	bus "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
	"github.com/stretchr/testify/require"
)

var adminClient = must(admin.NewClientFromConnectionString(connectionString, nil))

func TestAzureAdministration(t *testing.T) {
	queue := newBusQueue(t, admin.QueueProperties{LockDuration: to.Ptr("PT45S"), UserMetadata: to.Ptr("<&>")})
	ctx, name, other := queue.ctx, queue.name, newBusQueue(t, admin.QueueProperties{})
	_, err := adminClient.CreateQueue(ctx, name, nil)
	var conflict *azcore.ResponseError
	require.ErrorAs(t, err, &conflict)
	require.Equal(t, 409, conflict.StatusCode)

	properties := must(adminClient.GetQueue(ctx, name, nil)).QueueProperties
	require.Equal(t, []string{"PT45S", "<&>"}, []string{*properties.LockDuration, *properties.UserMetadata})
	properties.MaxDeliveryCount = to.Ptr[int32](3)
	require.Equal(t, properties, must(adminClient.UpdateQueue(ctx, name, properties, nil)).QueueProperties)

	queue.send(t, bus.Message{}, "a")
	counts := must(adminClient.GetQueueRuntimeProperties(ctx, name, nil))
	require.EqualValues(t, 1, counts.ActiveMessageCount)
	require.WithinDuration(t, time.Now(), counts.CreatedAt, patience)

	var listed []string
	for pages := adminClient.NewListQueuesPager(&admin.ListQueuesOptions{MaxPageSize: 1}); pages.More(); {
		for _, item := range must(pages.NextPage(ctx)).Queues {
			listed = append(listed, item.QueueName)
		}
	}
	require.Subset(t, listed, []string{name, other.name})
	require.Len(t, must(adminClient.NewListQueuesRuntimePropertiesPager(nil).NextPage(ctx)).QueueRuntimeProperties, len(listed))
	require.Equal(t, "Standard", must(adminClient.GetNamespaceProperties(ctx, nil)).SKU)
	must(adminClient.DeleteQueue(ctx, name, nil))
	require.Nil(t, must(adminClient.GetQueue(ctx, name, nil)))
}

func TestAzureTopics(t *testing.T) {
	ctx, topic, client := deadline(t), uniqueName(), newBusClient(t)
	must(adminClient.CreateTopic(ctx, topic, nil))
	rules := map[string]admin.RuleProperties{
		"sql": {
			Name:   "large",
			Filter: &admin.SQLFilter{Expression: "n > @least", Parameters: map[string]any{"@least": int64(5)}},
			Action: &admin.SQLAction{Expression: "SET size = 'large'"},
		},
		"correlation": {
			Name:   "red",
			Filter: &admin.CorrelationFilter{Subject: to.Ptr("red"), ApplicationProperties: map[string]any{"n": int64(1)}},
		},
	}
	must(adminClient.CreateSubscription(ctx, topic, "all", nil))
	require.IsType(t, &admin.TrueFilter{}, must(adminClient.GetRule(ctx, topic, "all", "$Default", nil)).Filter)
	for name, rule := range rules {
		must(adminClient.CreateSubscription(ctx, topic, name, nil))
		must(adminClient.DeleteRule(ctx, topic, name, "$Default", nil))
		must(adminClient.CreateRule(ctx, topic, name, &admin.CreateRuleOptions{Name: &rule.Name, Filter: rule.Filter, Action: rule.Action}))
		require.Equal(t, []admin.RuleProperties{rule}, must(adminClient.NewListRulesPager(topic, name, nil).NextPage(ctx)).Rules)
	}

	sender := must(client.NewSender(topic, nil))
	require.NoError(t, sender.SendMessage(ctx, &bus.Message{Body: []byte("a"), Subject: to.Ptr("red"), ApplicationProperties: map[string]any{"n": 1}}, nil))
	require.NoError(t, sender.SendMessage(ctx, &bus.Message{Body: []byte("b"), ApplicationProperties: map[string]any{"n": 9}}, nil))
	for name, count := range map[string]int{"all": 2, "sql": 1, "correlation": 1} {
		require.EqualValues(t, count, must(adminClient.GetSubscriptionRuntimeProperties(ctx, topic, name, nil)).ActiveMessageCount)
	}
	receiver := func(name string) *bus.Receiver { return must(client.NewReceiverForSubscription(topic, name, nil)) }
	expect(t, receiver("all"), "a", "b")
	expect(t, receiver("correlation"), "a")
	require.Equal(t, "large", expect(t, receiver("sql"), "b")[0].ApplicationProperties["size"])

	require.EqualValues(t, 3, must(adminClient.GetTopicRuntimeProperties(ctx, topic, nil)).SubscriptionCount)
	must(adminClient.UpdateTopic(ctx, topic, must(adminClient.GetTopic(ctx, topic, nil)).TopicProperties, nil))
	must(adminClient.UpdateSubscription(ctx, topic, "all", must(adminClient.GetSubscription(ctx, topic, "all", nil)).SubscriptionProperties, nil))
	must(adminClient.DeleteSubscription(ctx, topic, "all", nil))
	require.Len(t, must(adminClient.NewListSubscriptionsPager(topic, nil).NextPage(ctx)).Subscriptions, 2)
	must(adminClient.DeleteTopic(ctx, topic, nil))
	require.Nil(t, must(adminClient.GetTopic(ctx, topic, nil)))
}
