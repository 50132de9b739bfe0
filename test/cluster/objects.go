package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/rest"

	"github.com/nftproxy/nftproxy/test/lab"
)

var scheme = func() *runtime.Scheme {
	s := runtime.NewScheme()
	utilruntime.Must(errors.Join(v1.AddToScheme(s), discoveryv1.AddToScheme(s), networkingv1.AddToScheme(s)))
	return s
}()

// encode gives the form that both the API and etcd use.
func encode(o runtime.Object) ([]byte, error) {
	return runtime.Encode(protobuf.NewSerializer(scheme, scheme), o)
}

func newClient(config *rest.Config) (*rest.RESTClient, error) {
	config.ContentType = runtime.ContentTypeProtobuf
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.Timeout = lab.Patience
	return rest.UnversionedRESTClientFor(config)
}

// Apply implements lab.Store. It writes several objects at a time, in no fixed
// order, and replaces an EndpointSlice with a single request.
func (c *Cluster) Apply(objects ...lab.Object) {
	c.t.Helper()
	lab.Must(c.t, each(objects, c.TryApply))
}

// TryApply is Apply for one object, from any goroutine, when failure is expected.
func (c *Cluster) TryApply(o lab.Object) error {
	err := c.send(http.MethodPut, o, o.GetName())
	if apierrors.IsNotFound(err) {
		err = c.send(http.MethodPost, o)
	}
	if apierrors.IsAlreadyExists(err) { // another test was quicker
		err = c.send(http.MethodPut, o, o.GetName())
	}
	if err != nil || !hasStatus(o) {
		return err
	}
	return c.send(http.MethodPut, o, o.GetName(), "status")
}

func hasStatus(o lab.Object) bool {
	switch o := o.(type) {
	case *v1.Service:
		return o.Spec.Type == v1.ServiceTypeLoadBalancer
	case *v1.Node:
		return true
	}
	return false
}

// Delete implements lab.Store.
func (c *Cluster) Delete(objects ...lab.Object) {
	c.t.Helper()
	lab.Must(c.t, each(objects, func(o lab.Object) error { return c.send(http.MethodDelete, o, o.GetName()) }))
}

// Read decodes what the API has at a path, such as "/api/v1/events", into out.
func (c *Cluster) Read(path string, out runtime.Object) {
	c.t.Helper()
	lab.Must(c.t, c.client.Get().RequestURI(path).Do(context.Background()).Into(out))
}

// send makes a request about o, at a path below its collection.
func (c *Cluster) send(method string, o lab.Object, below ...string) error {
	request := c.client.Verb(method).AbsPath(collection(o), path.Join(below...))
	if method != http.MethodDelete {
		body, err := encode(o)
		if err != nil {
			return err
		}
		request.SetHeader("Content-Type", runtime.ContentTypeProtobuf).Body(body)
	}
	if err := request.Do(context.Background()).Error(); err != nil {
		return fmt.Errorf("%s %s/%s: %w", method, collection(o), o.GetName(), err)
	}
	return nil
}

func collection(o lab.Object) string {
	resource, _ := meta.UnsafeGuessKindToResource(o.GetObjectKind().GroupVersionKind())
	root, namespace := "/apis", ""
	if resource.Group == "" {
		root = "/api"
	}
	if o.GetNamespace() != "" {
		namespace = "namespaces/" + o.GetNamespace()
	}
	return path.Join(root, resource.Group, resource.Version, namespace, resource.Resource)
}

// each calls f for several items at a time, and returns the first error.
func each[T any](items []T, f func(T) error) error {
	group, ctx := errgroup.WithContext(context.Background())
	group.SetLimit(16)
	for _, item := range items {
		if ctx.Err() == nil {
			group.Go(func() error { return f(item) })
		}
	}
	return group.Wait()
}
