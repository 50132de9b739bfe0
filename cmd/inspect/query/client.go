package query

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Client asks a daemon. It is instance.Dial, or stands in for it.
type Client func(context.Context) (net.Conn, error)

// Explain asks what becomes of connections to a target.
func (c Client) Explain(ctx context.Context, q explain.Query) (*explain.Report, error) {
	values := url.Values{"target": {q.Target}}
	if q.From.IsValid() {
		values.Set("from", q.From.String())
	}
	if q.Traffic {
		values.Set("traffic", "")
	}
	return get[*explain.Report](ctx, c, explainPath+"?"+values.Encode())
}

// Flows asks for the live connections to a target, or to every Service if it is empty.
func (c Client) Flows(ctx context.Context, target string) (*flows.Report, error) {
	return get[*flows.Report](ctx, c, flowsPath+"?"+url.Values{"target": {target}}.Encode())
}

// Status asks how the daemon is doing.
func (c Client) Status(ctx context.Context) (*Status, error) { return get[*Status](ctx, c, statusPath) }

// Services asks for the names of all Services.
func (c Client) Services(ctx context.Context) ([]model.Name, error) {
	return get[[]model.Name](ctx, c, servicesPath)
}

// Daemon asks for what the doctor needs to know.
func (c Client) Daemon(ctx context.Context) (*doctor.Daemon, error) {
	return get[*doctor.Daemon](ctx, c, doctorPath)
}

func get[T any](ctx context.Context, dial Client, path string) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := dial(ctx)
	if err != nil {
		return answer, err
	}
	defer conn.Close()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://nftproxy"+path, nil)
	if err != nil {
		return answer, err
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return conn, nil
	}}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return answer, fmt.Errorf("the daemon did not answer: %w", err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		complaint, err := io.ReadAll(response.Body)
		return answer, errors.Join(errors.New(screen.Escape(strings.TrimSpace(string(complaint)))), err)
	}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return answer, fmt.Errorf("read the daemon's answer: %w", err)
	}
	return answer, nil
}
