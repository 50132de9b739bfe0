package main

import "github.com/nftproxy/nftproxy/test/lab"

// crashPod stops the server of one of a Service's pods, which stays ready.
func (d *demo) crashPod() {
	node := d.lab.Nodes[0]
	doomed := node.AddPod("api-a")
	api := lab.Service{
		Name:      "api",
		ClusterIP: lab.IPs{lab.ClusterIP(2)[lab.IPv4]},
		Endpoints: lab.Endpoints(doomed, node.AddPod("api-b")),
	}
	d.addManifest("api.yaml", api.Objects()...)
	addr := api.ClusterIP.At(lab.IPv4, lab.ServicePort)
	d.pod.AwaitPod(lab.TCP, addr, "api-a")

	doomed.Crash()
	d.line("api-a crashes, and its slice still says that it is ready")
	traffic := d.pod.StartTraffic(lab.Probe{To: addr, Timeout: lab.Patience}, 100, 3000)
	traffic.AwaitMore(d.t, 100)
	report := traffic.Stop()
	retried := d.proxy.Metric("nftproxy_endpoint_refusals_total", `outcome="retried"`)
	d.line("of %d connections it refused %v, which went to api-b; %d failed", report.Made, retried, report.Lost)
}
