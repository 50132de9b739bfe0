package config

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	clientmetrics "k8s.io/client-go/tools/metrics"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/config/wire"
)

// Client talks to the API server. It takes credentials and transport from
// client-go, and leaves decoding to package wire.
type Client struct {
	http   *http.Client
	server *url.URL
	accept string
	// limiter paces events and retries. A first attempt to list or watch never waits.
	limiter flowcontrol.RateLimiter
}

// NewClient reads the credentials. It does not connect.
func NewClient(o options.Client) (*Client, error) {
	config, err := restConfig(o)
	if err != nil {
		return nil, err
	}
	config.Dial = dialer.DialContext
	config.UserAgent = rest.DefaultKubernetesUserAgent()
	// On a cluster's network, gzip takes longer than sending the bytes.
	config.DisableCompression = true

	c := &Client{accept: accepted(o), limiter: flowcontrol.NewFakeAlwaysRateLimiter()}
	if o.QPS > 0 {
		c.limiter = flowcontrol.NewTokenBucketRateLimiter(o.QPS, max(o.Burst, 1))
	}
	if c.server, _, err = rest.DefaultServerUrlFor(config); err != nil {
		return nil, fmt.Errorf("the API server's address: %w", err)
	}
	if c.http, err = rest.HTTPClientFor(config); err != nil {
		return nil, fmt.Errorf("credentials for %s: %w", c.Server(), err)
	}
	return c, nil
}

// Server returns the API server's URL.
func (c *Client) Server() string { return c.server.Redacted() }

func restConfig(o options.Client) (*rest.Config, error) {
	if o.Kubeconfig == "" && o.Master == "" {
		config, err := rest.InClusterConfig()
		if errors.Is(err, rest.ErrNotInCluster) {
			return nil, errors.New("no API server is named, and this is not a pod: give --kubeconfig, or --from-files to run without a cluster")
		} else if err != nil {
			return nil, fmt.Errorf("read the pod's service account (mount its token, or give --kubeconfig): %w", err)
		}
		return config, nil
	}
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(
		&clientcmd.ClientConfigLoadingRules{ExplicitPath: o.Kubeconfig},
		&clientcmd.ConfigOverrides{ClusterInfo: clientcmdapi.Cluster{Server: o.Master}},
	).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, fmt.Errorf("kubeconfig %s names no server: set its current-context, or give --master", o.Kubeconfig)
	} else if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", o.Kubeconfig, err)
	}
	return config, nil
}

// accepted asks for protobuf, unless the configuration prefers JSON.
func accepted(o options.Client) string {
	if strings.HasPrefix(cmp.Or(o.AcceptContentTypes, o.ContentType), runtime.ContentTypeJSON) {
		return runtime.ContentTypeJSON
	}
	return runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
}

// unreachableAfter ends a connection, or an attempt at one, that the peer does
// not acknowledge. TCP's own back-off would sleep through the end of an outage.
const unreachableAfter = 8 * time.Second

var dialer = net.Dialer{
	Timeout:         30 * time.Second,
	KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: unreachableAfter / 2, Interval: time.Second},
	Control: func(_, _ string, conn syscall.RawConn) error {
		var optionErr error
		err := conn.Control(func(fd uintptr) {
			optionErr = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(unreachableAfter.Milliseconds()))
		})
		return cmp.Or(err, optionErr)
	},
}

// do sends a request, with a JSON body if any. An answer other than success is
// an *apierrors.StatusError.
func (c *Client) do(ctx context.Context, method, path string, query url.Values, body io.Reader) (*http.Response, error) {
	u := c.server.JoinPath(path)
	u.RawQuery = query.Encode()
	request, err := http.NewRequestWithContext(ctx, method, u.String(), body)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", c.accept)
	if body != nil {
		request.Header.Set("Content-Type", runtime.ContentTypeJSON)
	}

	start := time.Now()
	response, err := c.http.Do(request)
	clientmetrics.RequestLatency.Observe(ctx, method, *u, time.Since(start))
	if err != nil {
		clientmetrics.RequestResult.Increment(ctx, "<error>", method, u.Host)
		return nil, errors.Unwrap(err) // without the URL, which differs at each attempt
	}
	clientmetrics.RequestResult.Increment(ctx, strconv.Itoa(response.StatusCode), method, u.Host)
	if response.StatusCode/100 != 2 {
		defer response.Body.Close()
		return nil, refusal(response)
	}
	return response, nil
}

// isOutage reports whether a request failed for want of a working server.
func isOutage(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return !ok || status.ErrStatus.Code >= http.StatusInternalServerError
}

// refusal gives the server's own words, or the HTTP status if there are none,
// as when a load balancer answers.
func refusal(response *http.Response) error {
	status, err := readStatus(response)
	if err != nil || status.Message == "" {
		status = metav1.Status{Message: "the server answered " + response.Status}
	}
	status.Code = int32(response.StatusCode)
	if seconds, err := strconv.ParseInt(response.Header.Get("Retry-After"), 10, 32); err == nil && status.Details == nil {
		status.Details = &metav1.StatusDetails{RetryAfterSeconds: int32(seconds)}
	}
	return &apierrors.StatusError{ErrStatus: status}
}

func readStatus(response *http.Response) (status metav1.Status, err error) {
	format, err := wire.For(response.Header.Get("Content-Type"))
	if err != nil {
		return status, err
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, 64<<10))
	if err != nil {
		return status, err
	}
	raw, err := format.Body(body)
	if err != nil {
		return status, err
	}
	err = format.Decode(raw, nil, &status)
	return status, err
}
