//go:build e2e && metallb

package dropin

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// freeAddresses are on the nodes' network, and no host has them.
var freeAddresses = lab.ParseIPs("192.168.0.240", "fd00::f0")

const metalLBObjects = `---
apiVersion: metallb.io/v1beta1
kind: IPAddressPool
metadata: {name: free}
spec: {addresses: [192.168.0.240/28, "fd00::f0/124"]}
---
apiVersion: metallb.io/v1beta1
kind: L2Advertisement
metadata: {name: all}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: default}
`

// MetalLB's speakers answer ARP and NDP for load balancer addresses, and leave the packets to the proxy.
// The test stands in for its controller, which only assigns the addresses. "make test-metallb" runs it.
func TestBesideMetalLB(t *testing.T) {
	installed := os.Getenv("METALLB_DIR")
	if installed == "" {
		t.Fatal("METALLB_DIR must name a folder with MetalLB's speaker and crds")
	}
	for _, mode := range []string{lab.IPTablesMode, lab.NFTablesMode} {
		t.Run(mode, func(t *testing.T) {
			api := cluster.Start(t) // of its own, as every Node takes part in the speakers' elections
			first := lab.NewRigOn(t, api, mode)
			second := first.Peer(api)
			rigs := []*lab.Rig{first, second}
			api.Kubectl("create", "-f", filepath.Join(installed, "crds"))
			api.Kubectl("wait", "--for=condition=established", "crd", "--all")
			api.Kubectl("apply", "-f", first.File("metallb.yaml", metalLBObjects))

			spread := lab.NewService(1, first.A, second.A)
			local := lab.NewService(2, second.B).WithHealthCheck()
			spread.LoadBalancerIP, local.LoadBalancerIP = freeAddresses.Add(1), freeAddresses.Add(2)
			first.Apply(spread, local)
			for _, r := range rigs {
				r.StartProgram(lab.KubeProxy)
			}
			client := first.Outside
			first.WantNoPod(client, spread.LoadBalancerIP.Both(lab.ServicePort))
			for _, r := range rigs {
				startSpeaker(r, api, filepath.Join(installed, "speaker"))
			}

			wantServed := func(pod string) {
				t.Helper()
				client.Run(lab.Tool(t, "ip"), "neighbour", "flush", "dev", lab.Uplink) // so that a speaker must answer again
				first.AwaitPod(client, spread.LoadBalancerIP.Both(lab.ServicePort), "a")
				for _, to := range local.LoadBalancerIP.Both(lab.ServicePort) {
					client.AwaitPod(lab.TCP, to, pod)
					if o := client.Connect(lab.UDP, to); o.Pod != pod || o.Masqueraded {
						t.Errorf("under %s, UDP to %s: %v, want %s to see the client", first.Proxy.Program, to, o, pod)
					}
				}
			}
			wantServed("b")
			switchTo := func(program lab.Program, pod string) {
				t.Helper()
				load := first.NewLoad()
				for _, s := range []lab.Service{spread, local} {
					for _, to := range s.LoadBalancerIP.Both(lab.ServicePort) {
						load.Add(client, to, lab.TCP, lab.UDP)
					}
				}
				for _, r := range rigs {
					r.Proxy.Stop()
					r.StartProgram(program)
					load.Flow()
				}
				load.WantNoLoss(fmt.Sprint("the switch to ", program))
				wantServed(pod)
			}
			switchTo(lab.NFTProxy, "b")

			// The address follows the Service's only endpoint to the other node.
			local.Endpoints = lab.Endpoints(first.C)
			first.Apply(local)
			wantServed("c")
			for _, r := range rigs {
				r.WantQuietLog()
			}
			switchTo(lab.KubeProxy, "c")
		})
	}
}

func startSpeaker(r *lab.Rig, api *cluster.Cluster, program string) {
	pod := "speaker-" + r.Node.Name
	api.Kubectl("run", pod, "--image=localhost/speaker") // it owns the speaker's status objects
	cmd := exec.Command(program, "--namespace=default", "--node-name="+r.Node.Name, "--pod-name="+pod, "--port=0")
	cmd.Env = []string{"KUBECONFIG=" + api.AdminKubeconfig}
	r.Node.Start("speaker", cmd)
}
