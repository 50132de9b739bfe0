package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/nftproxy/nftproxy/test/lab"
)

// killNode spreads a Service over two more nodes, and cuts one of them off under traffic.
func (d *demo) killNode() {
	doomed, other := d.lab.AddNode("node2"), d.lab.AddNode("node3")
	shop := lab.Service{
		Name:      "shop",
		ClusterIP: lab.IPs{lab.ClusterIP(1)[lab.IPv4]},
		Endpoints: lab.Endpoints(doomed.AddPod("shop-on-node2"), other.AddPod("shop-on-node3")),
	}
	d.addManifest("shop.yaml", append(shop.Objects(), doomed.Object(), other.Object())...)
	addr := shop.ClusterIP.At(lab.IPv4, lab.ServicePort)
	d.pod.AwaitPod(lab.TCP, addr, "shop-on-node2")
	lab.Eventually(d.t, "the proxy to hear both nodes answer", func() error {
		if known := d.proxy.Metric("nftproxy_nodes_known"); known < 2 {
			return fmt.Errorf("it knows %v", known)
		}
		return nil
	})

	d.line("node2 is cut off, while 100 connections a second go to its pod and to one on node3")
	plugIn := d.lab.Unplug(doomed.Host)
	cut := time.Now()
	traffic := d.pod.StartTraffic(lab.Probe{To: addr, Timeout: lab.Patience}, 100, 3000)
	d.proxy.AwaitLog("Setting aside")
	d.line("it is set aside after %v, although its pod is still ready", since(cut))
	traffic.AwaitMore(d.t, 50)
	report := traffic.Stop()
	d.line("%d connections, %d failed", report.Made, report.Lost)
	d.command("status")

	plugIn()
	back := time.Now()
	d.proxy.AwaitLog("back in use")
	d.line("node2 is plugged in, and back in use after %v", since(back))
}

func (d *demo) addManifest(name string, objects ...lab.Object) {
	var text strings.Builder
	for _, o := range objects {
		document, err := yaml.Marshal(o)
		d.check(err)
		fmt.Fprintf(&text, "---\n%s", document)
	}
	d.check(os.WriteFile(filepath.Join(d.manifests, name), []byte(text.String()), 0o644))
}
