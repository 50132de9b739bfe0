package traffic

import (
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/segment"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestAnUnansweredConnectionCountsOnce(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		counted, uncounted, healthy := lab.NewService(1, r.A), lab.NewService(2, r.A), lab.NewService(3, r.Node.AddHostPod("host"))
		counted.Annotations = map[string]string{model.MetricsAnnotation: "true"}
		healthy.Annotations = counted.Annotations
		r.Apply(counted, uncounted, healthy)
		r.Start()
		clients := []*lab.Host{r.Client, r.Outside, r.Node.Host}
		for _, from := range clients {
			r.WantPod(from, r.Frontends(healthy), "host")
		}

		// The pod answers only a connection's third SYN.
		r.A.NFT(`table inet faults {
			set once { typeof tcp sequence; flags dynamic; }
			set twice { typeof tcp sequence; flags dynamic; }
			chain arriving { type filter hook input priority 0;
				tcp flags == syn tcp sequence != @once add @once { tcp sequence } drop
				tcp flags == syn tcp sequence != @twice add @twice { tcp sequence } drop
			}
		}`)
		var connecting errgroup.Group
		for _, from := range clients {
			for _, to := range append(r.Frontends(counted), r.Frontends(uncounted)...) {
				connecting.Go(func() error { return from.Connect(lab.TCP, to).WantPod("a") })
			}
		}
		r.Must(connecting.Wait())

		each := float64(len(clients) * len(r.Frontends(counted)))
		r.AwaitMetric(2*each, "nftproxy_connections_unanswered_total")
		r.AwaitMetric(each, "nftproxy_service_connections_unanswered_total")
		r.AwaitMetric(each, "nftproxy_service_connections_unanswered_total", fmt.Sprintf("service=%q", counted.Name))
		r.AwaitMetric(2*each, connections)
		r.WantQuietLog()
	})
}

func TestPacketsDroppedAsInvalidAreCounted(t *testing.T) {
	t.Parallel()
	const metric = "kubeproxy_iptables_ct_state_invalid_dropped_packets_total"
	for _, backend := range lab.Backends {
		t.Run(string(backend), func(t *testing.T) {
			r := lab.NewRig(t)
			r.Node.UseIPTables(backend)
			r.Apply(lab.NewService(1, r.A))
			r.Start()
			var sender *segment.Sender
			r.Must(r.Client.NS.Do(func() (err error) {
				sender, err = segment.Open(0)
				return err
			}))
			defer sender.Close()
			send := func(n int) {
				for _, f := range lab.Families {
					for range n {
						from := netip.AddrPortFrom(r.Client.IP[f], 1234)
						sender.Send(segment.Segment{From: from, To: r.A.IP.At(f, lab.PodPort), Flags: segment.FIN | segment.ACK})
					}
				}
			}
			r.AwaitMetric(0, metric)
			send(5)
			r.AwaitMetric(10, metric)
			r.Node.Restore(backend, "*filter\n-Z KUBE-FORWARD\nCOMMIT\n")
			send(1)
			r.AwaitMetric(12, metric)
		})
	}
}
