package target

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

func TestParse(t *testing.T) {
	ip := netip.MustParseAddr
	web, bare := model.Name{Namespace: "shop", Name: "web"}, model.Name{Name: "web"}
	for text, want := range map[string]Target{
		"Shop/Web":                      {Name: web},
		"web.shop.svc.cluster.local:80": {Name: web, Port: 80},
		"svc/web":                       {Name: bare},
		"service/web:http":              {Name: bare, PortName: "http"},
		"shop/web:53/udp":               {Name: web, Port: 53, Protocol: model.UDP},
		"web.svc":                       {Name: model.Name{Namespace: "svc", Name: "web"}},
		"[fd00::1]:53/UDP":              {Addr: ip("fd00::1"), Port: 53, Protocol: model.UDP},
		"::ffff:10.0.0.1":               {Addr: ip("10.0.0.1")},
		":30080":                        {Port: 30080},
	} {
		for _, form := range []string{" " + text + "\n", want.String()} {
			if got, err := Parse(form); got != want || err != nil {
				t.Errorf("%q: got %+v, %v", form, got, err)
			}
		}
	}
	for _, text := range []string{
		"", "10.0.0.256", "10.0.0.256:80", "10.0.0.1:0", "65536", "shop/", "svc/", "10.0.0.1:80/icmp",
		"web:", "web:0", "web:65536", "web:80/icmp", "fd00::1::2", strings.Repeat("a", 254),
	} {
		if got, err := Parse(text); err == nil {
			t.Errorf("%q is read as %+v", text, got)
		}
	}
}
