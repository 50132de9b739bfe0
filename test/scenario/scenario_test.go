package scenario

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var fromFiles = Target{Program: lab.NFTProxy, Store: Files, Observe: Explained}

func TestFromFiles(t *testing.T) { Run(t, fromFiles) }

// Operators and CNI plugins read our tables with the nft of their host. The oldest that we support is 0.9.8.
func TestListing(t *testing.T) {
	w := newWorld(t, fromFiles)
	s := w.service(Case{Service: lab.Service{ExternalLocal: true, AffinitySeconds: 600, SourceRanges: outsideOnly, Endpoints: ready("a1", "b1")}})
	empty := w.service(Case{})
	w.apply(s, empty)
	w.start()
	w.connect(s, record{Outside, lab.IPv4, lab.TCP}, LoadBalancerIP)

	nft := lab.Tool(t, "nft-debian11")
	text, asJSON := w.node1.Run(nft, "list", "ruleset"), w.node1.Run(nft, "-j", "list", "ruleset")
	asJSON = strings.ReplaceAll(asJSON, lab.NoMapUpdates, "")
	if !json.Valid([]byte(asJSON)) {
		t.Errorf("not JSON:\n%s", asJSON)
	}
	for _, ips := range []lab.IPs{s.ClusterIP, s.ExternalIP, s.LoadBalancerIP, empty.ClusterIP, w.pods["a1"].IP, w.pods["b1"].IP, w.outside.IP} {
		for _, ip := range ips.Strings() {
			if !strings.Contains(text, ip) || !strings.Contains(asJSON, `"`+ip+`"`) {
				t.Errorf("a listing lacks %s", ip)
			}
		}
	}
	// What nft prints for a value or an expression that it cannot make sense of.
	for _, garbage := range []string{"invalid type", "unknown", "@nh,", "@th,"} {
		if strings.Contains(text, garbage) {
			t.Errorf("the listing has %q", garbage)
		}
	}
	if t.Failed() {
		t.Log(text)
	}
}
