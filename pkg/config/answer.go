package config

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/nftproxy/nftproxy/pkg/config/wire"
)

var errSilent = errors.New("the server has gone silent")

// answer is the body of a list or watch. It fails with errSilent once the server
// has sent nothing for too long, which TCP cannot see behind a load balancer.
type answer struct {
	format wire.Format
	// pinged is set on HTTP/2, where client-go finds a dead connection within 45 s.
	pinged bool

	body     io.ReadCloser
	ctx      context.Context
	cancel   context.CancelCauseFunc
	patience time.Duration
	watchdog *time.Timer
}

func (c *Client) get(ctx context.Context, path string, query url.Values, patience time.Duration) (*answer, error) {
	a := &answer{patience: patience, body: http.NoBody}
	a.ctx, a.cancel = context.WithCancelCause(ctx)
	a.watchdog = time.AfterFunc(patience, func() {
		// The next attempt must not pick up a connection that died with this one.
		utilnet.CloseIdleConnectionsFor(c.http.Transport)
		a.cancel(errSilent)
	})
	response, err := c.do(a.ctx, http.MethodGet, path, query, nil) //nolint:bodyclose // a.close does
	if err == nil {
		a.body, a.pinged = response.Body, response.ProtoMajor >= 2
		a.format, err = wire.For(response.Header.Get("Content-Type"))
	}
	if err != nil {
		defer a.close()
		return nil, a.cause(err)
	}
	return a, nil
}

func (a *answer) Read(p []byte) (int, error) {
	a.watchdog.Reset(a.patience)
	n, err := a.body.Read(p)
	return n, a.cause(err)
}

func (a *answer) cause(err error) error {
	if err != nil && a.ctx.Err() != nil {
		return context.Cause(a.ctx)
	}
	return err
}

func (a *answer) close() {
	a.watchdog.Stop()
	a.body.Close()
	a.cancel(nil)
}
