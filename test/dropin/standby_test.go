package dropin

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

var expiry = regexp.MustCompile(`expires \w+`)

// This plays the steps of the first sync of kube-proxy's ipvs mode, apart from IPVS itself. test/vm has the real one.
func TestTheStandbyServesUntilIPVSModeMarksAPacket(t *testing.T) {
	n := newNode(lab.NewRig(t, lab.IPVSMode), lab.IPTablesNFT)
	web := n.service(n.A)
	n.Apply(web)
	n.Start().Stop()
	n.Node.NFT("delete table ip kube-proxy; delete table ip6 kube-proxy")
	wantLease := func(least, most time.Duration) {
		t.Helper()
		for _, family := range []string{"ip", "ip6"} {
			lease := n.Node.NFT("list set " + family + " nftproxy-standby lease")
			left, err := time.ParseDuration(strings.TrimPrefix(expiry.FindString(lease), "expires "))
			if err != nil || left < least || left > most {
				t.Fatalf("want %v to %v left in\n%s", least, most, lease)
			}
		}
	}
	n.WantPod(n.Outside, n.Frontends(web), "a")
	wantLease(5*time.Minute, 10*time.Minute)

	for _, addr := range web.ClusterIP {
		n.ip(n.Node.Host, "addr add %s dev lo", addr)
	}
	for _, from := range n.clients() {
		n.WantPod(from, n.Frontends(web), "a")
	}
	wantLease(0, time.Minute)

	n.restore(`*nat
-A PREROUTING -m addrtype --dst-type LOCAL -j MARK --or-mark 0x4000
COMMIT
`)
	n.WantNoPod(n.Outside, n.Node.IP.Both(web.NodePort()))
	n.WantNoPod(n.Node.Host, n.Frontends(web))
}
