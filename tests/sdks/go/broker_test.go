// The Go SDKs against a broker that ../scenario.py starts. The cases share the broker's
// clock, so none may call t.Parallel.
package sdks

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const patience = 30 * time.Second

var (
	brokerURL = setting("BROKER_URL")
	keyName   = setting("BROKER_KEY_NAME")
	keySecret = setting("BROKER_KEY_SECRET")
	names     atomic.Int32
)

func setting(name string) string {
	value := os.Getenv(name)
	if value == "" {
		panic(name + " is not set: run `make test-sdks`")
	}
	return value
}

// must returns a call's result, and stops the run if the call failed.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func deadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

func uniqueName() string {
	return fmt.Sprintf("go-%d", names.Add(1))
}

func advance(t *testing.T, by time.Duration) {
	post(t, fmt.Sprintf("%s/v1/testing/advance?seconds=%.0f", brokerURL, by.Seconds()))
}

// restart ends the broker with "stop" or "kill", and returns once it serves again.
func restart(t *testing.T, how string) {
	post(t, setting("BROKER_RESTART_URL")+"/"+how)
}

func post(t *testing.T, url string) {
	request := must(http.NewRequestWithContext(deadline(t), "POST", url, nil))
	request.SetBasicAuth(keyName, keySecret)
	request.Close = true
	response := must(http.DefaultClient.Do(request))
	defer response.Body.Close()
	require.Less(t, response.StatusCode, 300)
}
