// Package cluster finds the proxy's pods, and runs commands on their nodes.
//
// It uses one REST client for its three API groups. A clientset would link every API group into the plugin.
package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
)

// Client reaches one cluster.
type Client struct {
	config *rest.Config
	rest   *rest.RESTClient
	params runtime.ParameterCodec
}

// New returns a client that does not limit its rate. Callers bound their concurrency.
func New(config *rest.Config) (*Client, error) {
	scheme := runtime.NewScheme()
	if err := errors.Join(v1.AddToScheme(scheme), discoveryv1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.APIPath = "/api"
	config.GroupVersion = &v1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.QPS = -1
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, err
	}
	return &Client{config, client, runtime.NewParameterCodec(scheme)}, nil
}

// Pod fetches one pod.
func (c *Client) Pod(ctx context.Context, namespace, name string) (*v1.Pod, error) {
	pod := new(v1.Pod)
	err := c.rest.Get().Namespace(namespace).Resource("pods").Name(name).Do(ctx).Into(pod)
	return pod, err
}

// Exec runs a command in the proxy's container. It returns the standard output
// followed by the standard error, also if the command fails.
func (c *Client) Exec(ctx context.Context, pod *v1.Pod, command ...string) ([]byte, error) {
	options := &v1.PodExecOptions{Container: Container(pod).Name, Command: command, Stdout: true, Stderr: true}
	url := c.rest.Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("exec").
		VersionedParams(options, c.params).URL()
	websocket, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	if err != nil {
		return nil, err
	}
	spdy, err := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url)
	if err != nil {
		return nil, err
	}
	executor, err := remotecommand.NewFallbackExecutor(websocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
	if err != nil {
		return nil, err
	}

	// The executor runs on a goroutine, because it ignores ctx while it waits for the server to upgrade the connection,
	// as it does when the node is dead. See SpdyRoundTripper.RoundTrip in
	// https://github.com/kubernetes/streaming/blob/v0.37.2/pkg/httpstream/spdy/roundtripper.go.
	var stdout, stderr bytes.Buffer
	done := make(chan error, 1)
	go func() {
		done <- executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr})
	}()
	select {
	case err = <-done:
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return append(stdout.Bytes(), stderr.Bytes()...), err
}

// RunsKubeProxy reports whether a proxy pod runs kube-proxy and not nftproxy. During a swap, one DaemonSet has pods of
// both. An image can have any name, so this asks the program for its version.
func (c *Client) RunsKubeProxy(ctx context.Context, pod *v1.Pod) (bool, error) {
	out, err := c.Exec(ctx, pod, "kube-proxy", "--version")
	if err != nil {
		return false, fmt.Errorf("run kube-proxy --version: %w", err)
	}
	return !strings.HasPrefix(string(out), "nftproxy "), nil
}
