package traffic

import (
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestALateDNSAnswerArrivesWhileNewQueriesGoElsewhere(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		const dnsPort, late = 53, 2 * time.Second
		slow := r.Lab.AddNode("far").AddPod("slow")
		var server *net.UDPConn
		r.Must(slow.NS.Do(func() (err error) {
			server, err = net.ListenUDP("udp", &net.UDPAddr{Port: dnsPort})
			return err
		}))
		defer server.Close()
		r.Must(server.SetDeadline(time.Now().Add(2 * lab.Patience)))
		r.A.Serve("a", r.A.IP.Both(dnsPort)...)
		s := lab.NewService(1, slow)
		s.Ports = []lab.Port{{Name: "dns", Protocol: lab.UDP, Port: dnsPort, TargetPort: dnsPort, NodePort: lab.NodePort(1)}}
		r.Apply(s)
		r.Start()

		answer := func(to netip.AddrPort) {
			_, err := server.WriteToUDPAddrPort([]byte("slow 192.0.2.1 53\n"), to)
			r.Must(err)
		}
		asked := map[*lab.Conn]netip.AddrPort{}
		for _, from := range []*lab.Host{r.Client, r.Outside, r.Node.Host} {
			for _, to := range append(s.ClusterIP.Both(dnsPort), r.Node.IP.Both(s.NodePort())...) {
				for _, answeredBefore := range []bool{false, true} {
					conn := from.DialUDP(to)
					conn.AskWithin(0)
					_, client, err := server.ReadFromUDPAddrPort(make([]byte, 64))
					r.Must(err)
					asked[conn] = client
					if answeredBefore {
						answer(client)
						r.Must(conn.Await(lab.Patience).WantPod("slow"))
					}
				}
			}
		}

		s.Endpoints = lab.Endpoints(slow, r.A)
		s.Endpoints[0].State = lab.NotReady
		r.Apply(s)
		unready := time.Now()
		r.AwaitMetric(float64(len(asked)), "kubeproxy_conntrack_reconciler_deleted_entries_total")
		for conn := range asked {
			r.Must(conn.AskWithin(lab.Patience).WantPod("a"))
		}
		time.Sleep(late - time.Since(unready))
		for _, client := range asked {
			answer(client)
		}
		for conn := range asked {
			r.Must(conn.Await(lab.Patience).WantPod("slow"))
		}
		// The pod's packets do not keep the way open.
		lab.Eventually(r, "the last of its flows to go", func() error {
			for _, client := range asked {
				answer(client)
			}
			if flows := r.Flows(lab.UDP, s.ClusterIP.At(lab.IPv4, dnsPort)); flows != len(asked)/4 {
				return fmt.Errorf("%d flows", flows)
			}
			return nil
		})
		r.WantQuietLog()
	})
}
