package traffic

import (
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestAServiceWithoutEndpointsRefusesEveryConnection(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		mode    string
		backend lab.Backend
	}{
		"iptables-nft":    {lab.IPTablesMode, lab.IPTablesNFT},
		"iptables-legacy": {lab.IPTablesMode, lab.IPTablesLegacy},
		"ipvs":            {lab.IPVSMode, lab.IPTablesNFT},
		"nftables":        {lab.NFTablesMode, lab.IPTablesNFT},
	} {
		t.Run(name, func(t *testing.T) {
			r := lab.NewRig(t, c.mode)
			r.Node.UseIPTables(c.backend)
			// These are the kernel's defaults: six errors to a client, and then one a second.
			r.Node.Sysctl("net.ipv4.icmp_ratemask", "6168")
			r.Node.Sysctl("net.ipv6.icmp.ratemask", "0-1,3-127")
			s := lab.NewService(1)
			// Without a rule, this would answer in the Service's place.
			r.Node.Serve("squatter", r.Node.IP.Both(s.NodePort())...)
			r.Apply(s)
			r.Start()
			r.Must(r.Client.Connect(lab.UDP, s.ClusterIP.At(lab.IPv4, lab.ServicePort)).Want(lab.Rejected))

			for _, from := range []*lab.Host{r.Client, r.Outside, r.Node.Host} {
				addrs := r.Frontends(s)
				if from == r.Node.Host {
					addrs = append(s.ClusterIP.Both(lab.ServicePort), r.Node.IP.Both(s.NodePort())...)
				}
				for _, to := range addrs {
					for range 20 {
						// A probe gives up before the client would repeat its SYN.
						r.Must(from.Probe(lab.TCP, to).Want(lab.Refused))
					}
				}
			}
			r.WantQuietLog()
		})
	}
}
