package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// proxySelectors find the pods of nftproxy's chart, and those with either label that distributions give kube-proxy.
// nftproxy has kube-proxy's labels too, if it was installed by changing the image of kube-proxy's DaemonSet.
var proxySelectors = []string{"app.kubernetes.io/name=nftproxy", "k8s-app=kube-proxy", "component=kube-proxy"}

// Scope says where to look.
type Scope struct {
	// Namespace, if set, is the only one to look in. Home is the user's own.
	Namespace, Home string
	// Selector replaces the usual labels of proxy pods.
	Selector string
	// Node, if set, leaves the others out.
	Node string
}

// Node is a Linux node and its proxy.
type Node struct {
	Name  string
	Ready bool
	// NoDaemonSets is set for a node that is not expected to have a proxy.
	NoDaemonSets bool
	// Networks holds its addresses, and its pods' ranges.
	Networks []netip.Prefix
	// Pods holds its proxy pods, with the best one to ask first. There are two during a handover or an upgrade.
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
	if err := c.list(ctx, coreAPI, "", "nodes", nodeOptions, &nodes); err != nil {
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
		found, err := c.proxyPods(ctx, scope, podOptions)
		if err != nil {
			return nil, fmt.Errorf("list pods: %w", err)
		}
		pods = append(pods, found...)
	}
	result := assign(nodes.Items, pods)
	if needsNone := scope.Node != "" && result[0].NoDaemonSets; len(pods) == 0 && !needsNone {
		return nil, errors.New("found no proxy pod; --proxy-namespace and --selector say where to look")
	}
	return result, nil
}

// proxyPods lists the pods that match options. Unless the scope names a namespace, it looks in all of them. For a user
// who may not do that, it looks in kube-system and in the user's own.
func (c *Client) proxyPods(ctx context.Context, scope Scope, options metav1.ListOptions) ([]v1.Pod, error) {
	pods, err := c.Pods(ctx, scope.Namespace, options)
	if scope.Namespace != "" {
		return pods, err
	}
	if apierrors.IsForbidden(err) {
		pods, err = c.Pods(ctx, metav1.NamespaceSystem, options)
		if atHome, homeErr := c.Pods(ctx, scope.Home, options); homeErr == nil && (err == nil || len(atHome) > 0) {
			pods, err = append(pods, atHome...), nil
		}
	}
	// Any tenant can give a pod the proxy's labels, and could then forge a node's answer. Tenants are not normally
	// allowed hostNetwork, which a real proxy must have.
	return slices.DeleteFunc(pods, func(pod v1.Pod) bool { return !pod.Spec.HostNetwork }), err
}

// assign gives each node its pods. Those that run come first, and otherwise the order is kept.
func assign(nodes []v1.Node, pods []v1.Pod) []Node {
	byNode, seen := map[string][]*v1.Pod{}, map[model.Name]bool{}
	for i := range pods {
		pod := &pods[i]
		if name := (model.Name{Namespace: pod.Namespace, Name: pod.Name}); !seen[name] {
			seen[name] = true // a pod can match several selectors
			byNode[pod.Spec.NodeName] = append(byNode[pod.Spec.NodeName], pod)
		}
	}
	var result []Node
	for _, node := range nodes {
		n := Node{Name: node.Name, NoDaemonSets: runsNoDaemonSets(&node), Pods: byNode[node.Name]}
		slices.SortStableFunc(n.Pods, func(a, b *v1.Pod) int { return rank(a) - rank(b) })
		n.Ready = slices.ContainsFunc(node.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
		})
		n.Networks = model.ParsePrefixes(node.Spec.PodCIDRs)
		for _, address := range node.Status.Addresses {
			if ip, ok := model.ParseAddr(address.Address); ok {
				n.Networks = append(n.Networks, netip.PrefixFrom(ip, ip.BitLen()))
			}
		}
		result = append(result, n)
	}
	return result
}

// rank is lowest for the pod that is best to ask. Readiness does not matter: the command finds the daemon through the
// host's network namespace, even if the daemon runs in the other pod.
func rank(pod *v1.Pod) int {
	switch {
	case CheckRunning(pod) != nil:
		return 2
	case pod.DeletionTimestamp != nil:
		return 1
	}
	return 0
}

// runsNoDaemonSets recognises the nodes on which no proxy pod is expected: EKS's Fargate and Auto Mode nodes, and
// virtual kubelets such as AKS's virtual nodes.
func runsNoDaemonSets(node *v1.Node) bool {
	compute := node.Labels["eks.amazonaws.com/compute-type"]
	return compute == "fargate" || compute == "auto" || node.Labels["type"] == "virtual-kubelet"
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
	// A crashed container's exit status and termination message say more than CrashLoopBackOff does.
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
