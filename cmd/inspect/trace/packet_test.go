package trace

import (
	"net/netip"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const client, service, pod, node = "10.244.1.4:1000", "10.96.0.1:80", "10.244.1.2:8080", "10.244.1.1:2000"

// datagram returns a header whose tag says nothing, as of IPv6 without flow labels.
func datagram(from, to string) header {
	return header{protocol: model.UDP, source: netip.MustParseAddrPort(from), destination: netip.MustParseAddrPort(to)}
}

func TestAPacketIsFollowedThoughItsIDChanges(t *testing.T) {
	r := newRecorder("")
	r.identify(1, datagram(client, service), true, false)
	r.identify(1, datagram(client, pod), false, false)
	r.identify(2, datagram(node, pod), false, false) // it has left a bridge
	r.packets[0].reached = postroutingEnd
	r.identify(3, datagram(node, pod), true, true) // and comes back through lo
	if p := r.byID[3]; len(r.packets) != 1 || p.first != datagram(client, service) || p.last != datagram(node, pod) || p.arrived() {
		t.Errorf("%d packets, and the last is %+v", len(r.packets), p)
	}
}

func TestPacketsThatOthersTraceAreLeftOut(t *testing.T) {
	r := newRecorder("")
	r.identify(1, datagram(client, service), true, false)
	r.identify(2, datagram("10.0.0.1:1", "10.0.0.2:2"), false, false)
	r.packets[0].reached = postroutingEnd
	r.identify(1, datagram("10.244.1.4:1001", service), false, false) // the kernel reuses ids
	if p := r.packets[0]; len(r.packets) != 1 || len(r.byID) != 0 || p.last != p.first {
		t.Errorf("%d packets, %d ids, and the first is %+v", len(r.packets), len(r.byID), p)
	}
}

func TestRepliesFindTheirRequests(t *testing.T) {
	request := func(from, masqueraded string, label uint32) *packet {
		p := &packet{first: datagram(from, service), last: datagram(masqueraded, pod)}
		p.first.tag.label = label
		return p
	}
	first, second := request(client, node, 1), request("10.244.1.4:1001", "10.244.1.1:2001", 2)
	third := request("10.244.1.4:1002", "10.244.1.1:2002", 3)
	reply, complaint := &packet{first: datagram(pod, node)}, &packet{first: datagram("192.168.0.1:0", "10.244.1.1:0")}
	complaint.first.isError, complaint.first.about = true, 2

	repeated := request(client, node, 4)
	got := connections([]*packet{first, second, third, repeated, complaint, reply}, func(h header) bool {
		return h.destination.String() == service
	})
	want := []connection{{request: first, reply: reply}, {request: second, reply: complaint}, {request: third}}
	if len(got) != len(want) {
		t.Fatalf("%d connections, want %d", len(got), len(want))
	}
	for i, c := range got {
		if *c != want[i] {
			t.Errorf("connection %d is %+v, want %+v", i, *c, want[i])
		}
	}
}
