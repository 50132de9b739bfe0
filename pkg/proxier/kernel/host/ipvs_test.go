//go:build vm

package host

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestOnlyKubeProxysIPVSServicesGo(t *testing.T) {
	isolated(t)
	run(t, "ip -batch -", `link add eth0 type dummy
addr add 192.0.2.1/24 dev eth0
addr add 2001:db8::1/64 dev eth0 nodad
`)
	run(t, "ipvsadm --restore", `-A -t 192.0.2.1:6443 -s rr
-A -u 192.0.2.1:30080 -s rr
-A -t 198.51.100.1:30080 -s rr
-A -t [2001:db8::1]:30080 -s rr
-A -t 203.0.113.1:443 -s rr
-A -f 7 -s rr
`)
	list := func() []string { return slices.Sorted(strings.Lines(run(t, "ipvsadm --save -n", ""))) }
	others := list()
	wantRemoved(t, "[]")

	run(t, "ip -batch -", `link add kube-ipvs0 type dummy
addr add 10.96.0.1/32 dev kube-ipvs0
addr add 203.0.113.1/32 dev kube-ipvs0
addr add fd00:96::1/128 dev kube-ipvs0
`)
	run(t, "ipset restore", `create KUBE-EXTERNAL-IP hash:ip,port
add KUBE-EXTERNAL-IP 192.0.2.1,tcp:80
add KUBE-EXTERNAL-IP 203.0.113.1,tcp:80
create KUBE-NODE-PORT-TCP bitmap:port range 0-65535
add KUBE-NODE-PORT-TCP 30080
create KUBE-6-NODE-PORT-SCTP-HASH hash:ip,port family inet6
add KUBE-6-NODE-PORT-SCTP-HASH 2001:db8::1,sctp:30081
`)
	run(t, "ipvsadm --restore", `-A -t 10.96.0.1:443 -s rr -p 100
-a -t 10.96.0.1:443 -r 10.244.0.2:443 -m
-A -u [fd00:96::1]:53 -s rr
-A -t 192.0.2.1:80 -s rr
-A -t 203.0.113.1:80 -s rr
-A -t 192.0.2.1:30080 -s rr
-A --sctp-service [2001:db8::1]:30081 -s rr
`)
	wantRemoved(t, "[6 IPVS services device kube-ipvs0 3 ipsets]", netip.MustParsePrefix("203.0.113.0/24"))
	if diff := cmp.Diff(others, list()); diff != "" {
		t.Errorf("IPVS services (-want +got):\n%s", diff)
	}
}
