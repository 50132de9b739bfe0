//go:build vm

package migrate

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestOnlyKubeProxysIPVSServicesGo(t *testing.T) {
	node := lab.New(t).AddNode("node")
	node.Feed(`link add own0 type dummy
addr add 192.0.2.1/24 dev own0
addr add 2001:db8::1/64 dev own0 nodad
`, "ip", "-batch", "-")
	node.Feed(`-A -t 192.0.2.1:6443 -s rr
-A -u 192.0.2.1:30080 -s rr
-A -t 198.51.100.1:30080 -s rr
-A -t [2001:db8::1]:30080 -s rr
-A -t 203.0.113.1:443 -s rr
-A -f 7 -s rr
`, "ipvsadm", "--restore")
	list := func() []string { return slices.Sorted(strings.Lines(node.Run("ipvsadm", "--save", "-n"))) }
	others := list()
	takeOverAll(t, node, nil)

	node.Feed(`link add kube-ipvs0 type dummy
addr add 10.96.0.1/32 dev kube-ipvs0
addr add 203.0.113.1/32 dev kube-ipvs0
addr add fd00:96::1/128 dev kube-ipvs0
`, "ip", "-batch", "-")
	node.Feed(`create KUBE-EXTERNAL-IP hash:ip,port
add KUBE-EXTERNAL-IP 192.0.2.1,tcp:80
add KUBE-EXTERNAL-IP 203.0.113.1,tcp:80
create KUBE-NODE-PORT-TCP bitmap:port range 0-65535
add KUBE-NODE-PORT-TCP 30080
create KUBE-6-NODE-PORT-SCTP-HASH hash:ip,port family inet6
add KUBE-6-NODE-PORT-SCTP-HASH 2001:db8::1,sctp:30081
`, "ipset", "restore")
	node.Feed(`-A -t 10.96.0.1:443 -s rr -p 100
-a -t 10.96.0.1:443 -r 10.244.0.2:443 -m
-A -u [fd00:96::1]:53 -s rr
-A -t 192.0.2.1:80 -s rr
-A -t 203.0.113.1:80 -s rr
-A -t 192.0.2.1:30080 -s rr
-A --sctp-service [2001:db8::1]:30081 -s rr
`, "ipvsadm", "--restore")
	exclude := []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24")}
	wantFound(t, node, exclude, "6 IPVS services", "device kube-ipvs0", "3 ipsets")
	takeOverAll(t, node, exclude)
	if diff := cmp.Diff(others, list()); diff != "" {
		t.Errorf("IPVS services (-want +got):\n%s", diff)
	}
}
