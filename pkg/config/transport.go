package config

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// unreachableAfter is how long the server may leave a SYN, data or a keep-alive unacknowledged, before the connection
// is given up and a new one is tried. TCP alone doubles the time between retransmissions, and would notice the end of
// an outage only much later.
const unreachableAfter = 8 * time.Second

var dialer = net.Dialer{
	Timeout:         30 * time.Second,
	KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: unreachableAfter / 2, Interval: time.Second},
	Control: func(network, address string, conn syscall.RawConn) error {
		return cmp.Or(
			setOption(conn, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(unreachableAfter.Milliseconds())),
			setPriority(network, address, conn),
		)
	},
	Resolver: &net.Resolver{PreferGo: true, Dial: (&net.Dialer{Control: setPriority}).DialContext},
}

// setPriority gives a socket [model.DaemonPriority], by which the rules recognise the daemon's own connections.
// Otherwise a Service that claims the API server's address could cut the daemon off, and it would never hear of the
// fix. Commands such as render may lack the capability to set the priority, and do not need it.
func setPriority(_, _ string, conn syscall.RawConn) error {
	err := setOption(conn, unix.SOL_SOCKET, unix.SO_PRIORITY, model.DaemonPriority)
	if errors.Is(err, unix.EPERM) {
		return nil
	}
	return err
}

func setOption(conn syscall.RawConn, level, option, value int) error {
	var optionErr error
	err := conn.Control(func(fd uintptr) { optionErr = unix.SetsockoptInt(int(fd), level, option, value) })
	return cmp.Or(err, optionErr)
}

var errSilent = errors.New("the server has gone silent")

// watchNote is what a watch and the transport tell each other, through the request's context.
type watchNote struct {
	// timeout is the time after which the server ends the watch.
	timeout time.Duration
	// cut is set if the transport has ended it, for its silence.
	cut atomic.Bool
}

type watchNoteKey struct{}

// transport ends a request when the server has sent nothing for too long. TCP keep-alives cannot detect that behind a
// load balancer, which acknowledges them itself. transport also logs an outage, because client-go retries most failed
// connections silently.
type transport struct {
	next     http.RoundTripper
	timing   *timing
	failure  *atomic.Pointer[error]
	loggedAt atomic.Pointer[time.Time] // nil unless an outage has been logged, and goes on
}

// WrappedRoundTripper lets client-go unwrap this transport, for example to close idle connections.
func (t *transport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t *transport) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(request.Context())
	note, _ := ctx.Value(watchNoteKey{}).(*watchNote)
	note = cmp.Or(note, new(watchNote))
	b := &body{ReadCloser: http.NoBody, ctx: ctx, cancel: cancel, maxSilence: t.timing.maxSilence}
	b.watchdog = time.AfterFunc(t.timing.maxHeaderWait, func() {
		note.cut.Store(true)
		// Other pooled connections to this server are probably dead too, and the next attempt must not use one.
		utilnet.CloseIdleConnectionsFor(t.next)
		cancel(errSilent)
	})
	response, err := t.next.RoundTrip(request.WithContext(ctx))
	if err != nil {
		err = cmp.Or(context.Cause(ctx), err)
	}
	if request.Context().Err() == nil {
		t.failure.Store(&err)
		t.log(klog.FromContext(ctx).WithValues("server", request.URL.Host), err)
	}
	if err != nil {
		b.Close()
		return nil, err
	}
	if response.ProtoMajor >= 2 {
		// In an idle cluster a healthy watch may get nothing, not even bookmarks. Over HTTP/2 it may stay silent for
		// its whole timeout, because client-go's pings find a dead connection within 45 s. See readIdleTimeoutSeconds
		// and pingTimeoutSeconds in https://github.com/kubernetes/apimachinery/blob/v0.37.2/pkg/util/net/http.go
		b.maxSilence += note.timeout
	}
	b.ReadCloser = response.Body
	response.Body = b
	return response, nil
}

// log reports an outage at most once a minute, and reports its end.
func (t *transport) log(log klog.Logger, err error) {
	last := t.loggedAt.Load()
	switch {
	case err == nil:
		if t.loggedAt.Swap(nil) != nil {
			log.Info("The API server answers again")
		}
	case last == nil || time.Since(*last) >= time.Minute:
		if t.loggedAt.CompareAndSwap(last, new(time.Now())) {
			log.Error(err, "Cannot reach the API server; keeping the last state and retrying")
		}
	}
}

// body is a response body whose request is cancelled if a read gets nothing for maxSilence.
type body struct {
	io.ReadCloser
	ctx        context.Context
	cancel     context.CancelCauseFunc
	maxSilence time.Duration
	watchdog   *time.Timer
}

// Read reports any broken connection as io.ErrUnexpectedEOF. That error ends a watch quietly, and the reflector
// resumes it. After most others the reflector lists everything again. See StreamWatcher.receive in
// https://github.com/kubernetes/apimachinery/blob/v0.37.2/pkg/watch/streamwatcher.go
func (b *body) Read(p []byte) (int, error) {
	b.watchdog.Reset(b.maxSilence)
	n, err := b.ReadCloser.Read(p)
	if err == nil || errors.Is(err, io.EOF) {
		return n, err
	}
	if b.ctx.Err() == nil {
		klog.FromContext(b.ctx).Info("Lost the connection to the API server", "reason", err)
	}
	return n, io.ErrUnexpectedEOF
}

func (b *body) Close() error {
	b.watchdog.Stop()
	b.cancel(nil)
	return b.ReadCloser.Close()
}
