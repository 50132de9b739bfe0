package cluster

import (
	"context"
	"encoding/json"
	"fmt"

	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const coreAPI, discoveryAPI = "/api/v1", "/apis/discovery.k8s.io/v1"

// list looks in all namespaces if the namespace is empty.
func (c *Client) list(ctx context.Context, api, namespace, resource string, o metav1.ListOptions, into runtime.Object) error {
	return c.rest.Get().AbsPath(api).NamespaceIfScoped(namespace, namespace != "").Resource(resource).
		VersionedParams(&o, c.params).Do(ctx).Into(into)
}

// Pods lists pods, of all namespaces if the namespace is empty.
func (c *Client) Pods(ctx context.Context, namespace string, options metav1.ListOptions) ([]v1.Pod, error) {
	var list v1.PodList
	err := c.list(ctx, coreAPI, namespace, "pods", options, &list)
	return list.Items, err
}

// Services lists Services, of all namespaces if the namespace is empty.
func (c *Client) Services(ctx context.Context, namespace string) ([]v1.Service, error) {
	var list v1.ServiceList
	err := c.list(ctx, coreAPI, namespace, "services", metav1.ListOptions{}, &list)
	return list.Items, err
}

// Service fetches one Service.
func (c *Client) Service(ctx context.Context, name model.Name) (*v1.Service, error) {
	service := new(v1.Service)
	err := c.rest.Get().Namespace(name.Namespace).Resource("services").Name(name.Name).Do(ctx).Into(service)
	return service, err
}

// Slices lists a Service's EndpointSlices.
func (c *Client) Slices(ctx context.Context, service *v1.Service) ([]discoveryv1.EndpointSlice, error) {
	var list discoveryv1.EndpointSliceList
	options := metav1.ListOptions{LabelSelector: discoveryv1.LabelServiceName + "=" + service.Name}
	err := c.list(ctx, discoveryAPI, service.Namespace, "endpointslices", options, &list)
	return list.Items, err
}

// Events lists the events of a Service, and not those of an earlier one with its name.
func (c *Client) Events(ctx context.Context, service *v1.Service) ([]v1.Event, error) {
	var list v1.EventList
	options := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("involvedObject.uid", string(service.UID)).String()}
	err := c.list(ctx, coreAPI, service.Namespace, "events", options, &list)
	return list.Items, err
}

// Names lists the names of a resource of the core group, without fetching the objects.
func (c *Client) Names(ctx context.Context, namespace, resource string) (names []string, err error) {
	body, err := c.rest.Get().NamespaceIfScoped(namespace, namespace != "").Resource(resource).
		SetHeader("Accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1").DoRaw(ctx)
	if err != nil {
		return nil, err
	}
	var list metav1.PartialObjectMetadataList
	err = json.Unmarshal(body, &list)
	for _, item := range list.Items {
		names = append(names, item.Name)
	}
	return names, err
}

// MayExec asks the API server whether the user may exec into a pod. Simply trying would leave a denial for every node
// in the audit log.
func (c *Client) MayExec(ctx context.Context, pod *v1.Pod) (bool, error) {
	review := authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{
		ResourceAttributes: &authorizationv1.ResourceAttributes{
			Verb: "create", Namespace: pod.Namespace, Resource: "pods", Subresource: "exec", Name: pod.Name,
		},
	}}
	body, _ := json.Marshal(review) // plain data always encodes
	body, err := c.rest.Post().AbsPath("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews").
		SetHeader("Content-Type", runtime.ContentTypeJSON).SetHeader("Accept", runtime.ContentTypeJSON).Body(body).DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(body, &review)
	}
	if err != nil {
		return false, fmt.Errorf("ask for this user's rights: %w", err)
	}
	return review.Status.Allowed, nil
}
