//go:build e2e

package cluster

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestCluster(t *testing.T) {
	l := lab.New(t)
	n := l.AddNode("n")
	a, b := n.AddPod("a"), n.AddPod("b")
	web := lab.Service{Name: "web", ClusterIP: lab.ClusterIP(1), LoadBalancerIP: lab.LoadBalancerIP(1), Endpoints: lab.Endpoints(a)}
	c := New(t)
	c.Seed(web.Objects()...)
	c.StartAPIServer()
	c.Apply(n.Object())
	n.StartProxy(lab.KubeProxy, c.Flag(), "--proxy-mode=nftables")
	n.AwaitPod(lab.TCP, web.ClusterIP.At(lab.IPv6, 80), "a")

	web.LoadBalancerIP, web.Endpoints = lab.LoadBalancerIP(2), lab.Endpoints(b)
	c.Apply(web.Objects()...)
	n.AwaitPod(lab.TCP, web.LoadBalancerIP.At(lab.IPv4, 80), "b")

	rights := c.Kubectl("auth", "can-i", "--list", "--kubeconfig="+c.Kubeconfig)
	if !strings.Contains(rights, "endpointslices") || strings.Contains(rights, "*.*") {
		t.Errorf("the proxy's rights:\n%s", rights)
	}

	c.Delete(web.Objects()...)
	c.StopAPIServer()
	c.StartAPIServer()
	var services v1.ServiceList
	c.Read("/api/v1/services?fieldSelector=metadata.name=web", &services)
	var node v1.Node
	c.Read("/api/v1/nodes/n", &node)
	if len(services.Items) != 0 || len(node.Status.Addresses) != 2 {
		t.Errorf("after a restart: Services %v, node addresses %v", services.Items, node.Status.Addresses)
	}
}
