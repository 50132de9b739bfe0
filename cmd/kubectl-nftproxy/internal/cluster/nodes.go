package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// proxySelectors find the chart's pods, and kube-proxy's under the two labels
// that distributions give them. A swap of the image keeps those.
var proxySelectors = []string{"app.kubernetes.io/name=nftproxy", "k8s-app=kube-proxy", "component=kube-proxy"}

// Scope says where to look.
type Scope struct {
	Namespace string
	// Selector replaces the usual labels of proxy pods.
	Selector string
	// Node, if set, leaves the others out.
	Node string
}

// Node is a Linux node and its proxy.
type Node struct {
	Name  string
	Ready bool
	// Pods has the best one to ask first. There are two during a handover.
	Pods []*v1.Pod
}

// Nodes lists the nodes in scope, also those that have no proxy.
func (c *Client) Nodes(ctx context.Context, scope Scope) ([]Node, error) {
	nodeOptions := metav1.ListOptions{LabelSelector: v1.LabelOSStable + "!=windows"}
	var podOptions metav1.ListOptions
	if scope.Node != "" {
		nodeOptions.FieldSelector = "metadata.name=" + scope.Node
		podOptions.FieldSelector = "spec.nodeName=" + scope.Node
	}
	var nodes v1.NodeList
	err := c.rest.Get().Resource("nodes").VersionedParams(&nodeOptions, c.params).Do(ctx).Into(&nodes)
	if err != nil {
		return nil, fmt.Errorf("list nodes: %w", err)
	}
	if scope.Node != "" && len(nodes.Items) == 0 {
		return nil, fmt.Errorf("there is no Linux node %q", scope.Node)
	}

	selectors := proxySelectors
	if scope.Selector != "" {
		selectors = []string{scope.Selector}
	}
	var pods []v1.Pod
	for _, selector := range selectors {
		podOptions.LabelSelector = selector
		var list v1.PodList
		err := c.rest.Get().Namespace(scope.Namespace).Resource("pods").VersionedParams(&podOptions, c.params).
			Do(ctx).Into(&list)
		if err != nil {
			return nil, fmt.Errorf("list pods: %w", err)
		}
		pods = append(pods, list.Items...)
	}
	if len(pods) == 0 {
		return nil, fmt.Errorf("found no proxy pod in namespace %s; --namespace and --selector say where to look",
			scope.Namespace)
	}
	return assign(nodes.Items, pods), nil
}

// assign gives each node its pods. Those that run come first, and otherwise the order is kept.
func assign(nodes []v1.Node, pods []v1.Pod) []Node {
	running, others := map[string][]*v1.Pod{}, map[string][]*v1.Pod{}
	seen := map[string]bool{}
	for i := range pods {
		pod := &pods[i]
		if seen[pod.Name] {
			continue
		}
		seen[pod.Name] = true
		byNode := others
		if pod.DeletionTimestamp == nil && CheckRunning(pod) == nil {
			byNode = running
		}
		byNode[pod.Spec.NodeName] = append(byNode[pod.Spec.NodeName], pod)
	}
	var result []Node
	for _, node := range nodes {
		ready := slices.ContainsFunc(node.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
		})
		result = append(result, Node{node.Name, ready, slices.Concat(running[node.Name], others[node.Name])})
	}
	return result
}

// Container returns the proxy's container, which may stand among sidecars.
func Container(pod *v1.Pod) *v1.Container {
	i := slices.IndexFunc(pod.Spec.Containers, func(c v1.Container) bool {
		return c.Name == "nftproxy" || c.Name == "kube-proxy"
	})
	return &pod.Spec.Containers[max(i, 0)]
}

func containerStatus(pod *v1.Pod) v1.ContainerStatus {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == Container(pod).Name {
			return status
		}
	}
	return v1.ContainerStatus{}
}

// CheckRunning says why the proxy's container does not run, if it does not.
func CheckRunning(pod *v1.Pod) error {
	status := containerStatus(pod)
	if status.State.Running != nil {
		return nil
	}
	reason, message := cmp.Or(pod.Status.Reason, string(pod.Status.Phase)), pod.Status.Message
	if waiting := status.State.Waiting; waiting != nil {
		reason, message = waiting.Reason, waiting.Message
	}
	// The end of its log says more than that it crashed.
	if ended := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated); ended != nil {
		reason = fmt.Sprintf("it exited with status %d", ended.ExitCode)
		message = ended.Message
	}
	text := fmt.Sprintf("pod %s is not running: %s", pod.Name, reason)
	if message != "" {
		text += ": " + message
	}
	return errors.New(text)
}
