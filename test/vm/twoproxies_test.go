//go:build vm

package vm

import (
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestGivingWayToIPVSMode(t *testing.T) {
	r := lab.NewRig(t, lab.IPVSMode)
	web := lab.NewService(1, r.A)
	web.Ports = web.Ports[:1]
	r.Apply(web)
	nftproxy := r.Start()
	r.AwaitPod(r.Client, web.ClusterIP.Both(lab.ServicePort), "a")

	// Only kube-proxy knows of this change, so an answer from b is its doing.
	web.Endpoints = lab.Endpoints(r.B)
	r.Node.LaunchProxy(lab.KubeProxy, serveFixedAPI(r, append(web.Objects(), r.Node.Object())), lab.IPVSMode)
	nftproxy.AwaitLog("Giving way to kube-proxy")
	t.Log("nftproxy has given way") // the guest is slow, so show progress
	lab.Eventually(t, "nftproxy's tables to go", func() error {
		return lacks(r.Node.Run(lab.Tool(t, "nft"), "list", "tables"), "proxy")
	})
	r.Command("status").Want(2, "NOT READY", "kube-proxy is running")
	r.AwaitPod(r.Outside, web.ClusterIP.Both(lab.ServicePort), "b")
}
