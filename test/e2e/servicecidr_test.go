//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestServiceCIDRsForbidden(t *testing.T) {
	c := cluster.Start(t, cluster.StreamingLists)
	c.Kubectl("create", "serviceaccount", "limited")
	c.Kubectl("create", "clusterrole", "limited", "--verb=list,watch", "--resource=services,endpointslices,nodes")
	c.Kubectl("create", "clusterrolebinding", "limited", "--clusterrole=limited", "--serviceaccount=default:limited")
	token := strings.TrimSpace(c.Kubectl("create", "token", "limited"))
	wantService(t, c, "--kubeconfig="+c.KubeconfigFor(token))
}

func TestServiceCIDRsUnknown(t *testing.T) {
	c := cluster.Start(t, "--emulated-version=1.32", cluster.NoStreamingLists)
	if resources := c.Kubectl("get", "--raw=/apis/networking.k8s.io/v1"); strings.Contains(resources, "servicecidrs") {
		t.Fatalf("the server has ServiceCIDRs: %s", resources)
	}
	wantService(t, c, c.Flag())
}

// wantService expects a proxy to become ready, and then to follow a Service.
func wantService(t *testing.T, c *cluster.Cluster, kubeconfig string) {
	t.Helper()
	node := lab.New(t).AddNode("node1")
	web := lab.Service{Name: "web", ClusterIP: lab.ClusterIP(1), Endpoints: lab.Endpoints(node.AddPod("a"))}
	c.Apply(append(web.Objects(), node.Object())...)
	node.StartProxy(lab.NFTProxy, kubeconfig)
	node.AwaitPod(lab.TCP, web.ClusterIP.At(lab.IPv4, 80), "a")

	web.Endpoints = lab.Endpoints(node.AddPod("b"))
	c.Apply(web.Slices()...)
	node.AwaitPod(lab.TCP, web.ClusterIP.At(lab.IPv6, 80), "b")
}
