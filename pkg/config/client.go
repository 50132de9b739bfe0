package config

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// The paths of the API groups.
const (
	coreAPI       = "/api/v1"
	discoveryAPI  = "/apis/discovery.k8s.io/v1"
	networkingAPI = "/apis/networking.k8s.io/v1"
)

// anyVersion, as a resourceVersion, lets the server answer from its cache.
const anyVersion = "0"

// Client talks to the API server. It is one REST client for three API groups,
// because client-go's typed clients would link every group into the program.
type Client struct {
	rest   *rest.RESTClient
	server string
	timing timing
	// unreachable holds the error of the latest request, or nil if the server answered it.
	unreachable atomic.Pointer[error]
}

// NewClient reads the credentials. It does not connect.
func NewClient(o options.Client) (*Client, error) {
	config, err := restConfig(o)
	if err != nil {
		return nil, err
	}
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, fmt.Errorf("the API server's address: %w", err)
	}
	c := &Client{server: server.Redacted(), timing: defaultTiming}

	config.ContentConfig = contentConfig(o)
	config.QPS = o.QPS
	config.Burst = o.Burst
	config.UserAgent = rest.DefaultKubernetesUserAgent()
	config.Dial = dialer.DialContext
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return &transport{next: next, timing: &c.timing, failure: &c.unreachable}
	})
	c.rest, err = rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("credentials for %s: %w", c.server, err)
	}
	return c, nil
}

// Server returns the API server's URL.
func (c *Client) Server() string { return c.server }

func restConfig(o options.Client) (*rest.Config, error) {
	if o.Kubeconfig == "" && o.Master == "" {
		config, err := rest.InClusterConfig()
		switch {
		case errors.Is(err, rest.ErrNotInCluster):
			return nil, errors.New("no API server is named, and this is not a pod: " +
				"give --kubeconfig, or --from-files to run without a cluster")
		case err != nil:
			return nil, fmt.Errorf("read the pod's service account (mount its token, or give --kubeconfig): %w", err)
		}
		return config, nil
	}
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(
		&clientcmd.ClientConfigLoadingRules{ExplicitPath: o.Kubeconfig},
		&clientcmd.ConfigOverrides{ClusterInfo: clientcmdapi.Cluster{Server: o.Master}},
	).ClientConfig()
	switch {
	case clientcmd.IsEmptyConfig(err):
		return nil, fmt.Errorf("kubeconfig %s names no server: set its current-context, or give --master", o.Kubeconfig)
	case err != nil:
		return nil, fmt.Errorf("kubeconfig %s: %w", o.Kubeconfig, err)
	}
	return config, nil
}

// contentConfig asks for protobuf, unless the options prefer JSON.
func contentConfig(o options.Client) rest.ContentConfig {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(v1.SchemeGroupVersion, &v1.Service{}, &v1.Node{}, &v1.Event{})
	scheme.AddKnownTypes(discoveryv1.SchemeGroupVersion, &discoveryv1.EndpointSlice{})
	scheme.AddKnownTypes(networkingv1.SchemeGroupVersion, &networkingv1.ServiceCIDR{})
	metav1.AddToGroupVersion(scheme, v1.SchemeGroupVersion)

	c := rest.ContentConfig{
		GroupVersion:         &v1.SchemeGroupVersion,
		NegotiatedSerializer: serializer.NewCodecFactory(scheme).WithoutConversion(),
		ContentType:          runtime.ContentTypeProtobuf,
		AcceptContentTypes:   runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON,
	}
	if strings.HasPrefix(cmp.Or(o.AcceptContentTypes, o.ContentType), runtime.ContentTypeJSON) {
		c.ContentType = runtime.ContentTypeJSON
		c.AcceptContentTypes = runtime.ContentTypeJSON
	}
	return c
}

// get starts a request for a resource, in all namespaces.
func (c *Client) get(api string, resource model.Resource, o metav1.ListOptions) *rest.Request {
	return c.rest.Get().AbsPath(api).Resource(string(resource)).
		SpecificallyVersionedParams(&o, metav1.ParameterCodec, metav1.SchemeGroupVersion)
}

// Node fetches any Node. It returns nil if there is none of that name.
func (c *Client) Node(ctx context.Context, name string) (*model.Node, error) {
	var node v1.Node
	err := c.get(coreAPI, model.Nodes, metav1.ListOptions{ResourceVersion: anyVersion}).Name(name).Do(ctx).Into(&node)
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("get Node %s: %w", name, withRemedy(err))
	}
	return convert.Node(&node), nil
}

// Nodes fetches all Nodes, from the server's cache.
func (c *Client) Nodes(ctx context.Context) (nodes []*model.Node, err error) {
	request := c.get(coreAPI, model.Nodes, metav1.ListOptions{ResourceVersion: anyVersion})
	if _, err := listEach(ctx, request, func(node *v1.Node) { nodes = append(nodes, convert.Node(node)) }); err != nil {
		return nil, fmt.Errorf("list Nodes: %w", withRemedy(err))
	}
	return nodes, nil
}

// Describe fetches the pod, node and zone of a Service's endpoints.
func (c *Client) Describe(ctx context.Context, service model.Name) (map[netip.Addr]model.EndpointInfo, error) {
	request := c.get(discoveryAPI, model.EndpointSlices, metav1.ListOptions{
		LabelSelector:   discoveryv1.LabelServiceName + "=" + service.Name,
		ResourceVersion: anyVersion,
	})
	infos := map[netip.Addr]model.EndpointInfo{}
	_, err := listEach(ctx, request.Namespace(service.Namespace), func(slice *discoveryv1.EndpointSlice) {
		maps.Copy(infos, convert.DescribeEndpoints(slice))
	})
	if err != nil {
		return nil, fmt.Errorf("list the EndpointSlices of %s: %w", service, withRemedy(err))
	}
	return infos, nil
}

// withRemedy adds advice to an error about credentials or permissions.
func withRemedy(err error) error {
	switch {
	case apierrors.IsForbidden(err):
		return fmt.Errorf("%w; bind the ClusterRole system:node-proxier to this user", err)
	case apierrors.IsUnauthorized(err):
		return fmt.Errorf("%w; the server does not accept these credentials", err)
	}
	return err
}
