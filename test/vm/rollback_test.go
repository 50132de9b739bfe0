//go:build vm

package vm

import (
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestRollbackToIPVSMode(t *testing.T) {
	r := lab.NewRig(t, lab.IPVSMode)
	web, moved := lab.NewService(1, r.A), lab.NewService(2, r.A)
	web.Ports, moved.Ports = web.Ports[:1], moved.Ports[:1]
	r.Apply(web, moved)
	r.Start()
	r.AwaitPod(r.Outside, r.Frontends(moved), "a")
	load := r.NewLoad()
	load.Add(r.Client, web.ClusterIP.At(lab.IPv4, lab.ServicePort), lab.TCP)
	load.Add(r.Node.Host, web.ClusterIP.At(lab.IPv6, lab.ServicePort), lab.TCP)
	load.Add(r.Outside, r.Node.IP.At(lab.IPv4, web.NodePort()), lab.TCP)
	load.Flow()

	r.Proxy.Stop()
	moved.Endpoints = lab.Endpoints(r.B)
	r.Node.StartProxy(lab.KubeProxy, serveFixedAPI(r, append(lab.ObjectsOf(web, moved), r.Node.Object())), lab.IPVSMode)
	r.Must(lacks(r.Node.Run(lab.Tool(t, "nft"), "list", "tables"), "kube-proxy"))
	r.WantPod(r.Outside, r.Frontends(moved), "b")
	load.WantNoLoss("rollback")
}
