package nft

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// FuzzDecode gives every decoder any datagram. None may panic, or make up more
// than it was given.
func FuzzDecode(f *testing.F) {
	state := ruleset.NewState()
	state.Configure(&ruleset.Settings{Families: bothFamilies})
	for part := range state.Prepare().Everything() {
		b := &batch{table: rule.OwnTable}
		b.delta(1, part)
		f.Add(b.Buf[:min(len(b.Buf), 16<<10)])
	}
	f.Fuzz(func(t *testing.T, datagram []byte) {
		seen := 0
		_ = netfilter.Split(datagram, func(m netfilter.Message) {
			seen += unix.NLMSG_HDRLEN + len(m.Attributes())
			new(Notice).note(m, func(Notice) {})
			a, found := m.Attributes(), inventory{chains: map[string]netfilter.Hook{}, sets: map[string]shape{}}
			found.noteChain(a)
			found.noteSet(a)
			found.generations()
			netfilter.Verdict(a)
			for _, element := range a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				key := element.Get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)
				packets(element)
				decodeElement(ruleset.HealthChecks, model.IPv6, element)
				if frontend, ok := frontendOf(key, model.IPv6); ok && !frontend.Addr.Is6() {
					t.Errorf("frontend %v", frontend)
				}
			}
		})
		if seen > len(datagram) {
			t.Errorf("%d bytes of messages in a datagram of %d", seen, len(datagram))
		}
	})
}

func FuzzFrontendRoundTrip(f *testing.F) {
	f.Add([]byte{10, 96, 0, 1}, uint16(80), uint8(6))
	f.Add(netip.IPv6Unspecified().AsSlice(), uint16(30000), uint8(132))
	f.Fuzz(func(t *testing.T, address []byte, port uint16, protocol uint8) {
		addr, ok := netip.AddrFromSlice(address)
		if !ok {
			return
		}
		want := model.Frontend{Addr: addr, Port: port, Protocol: model.Protocol(protocol)}
		key := bytesOf(&rule.Element{Frontend: want}, ruleset.Frontends.Key)
		if got, ok := frontendOf(key, want.Family()); !ok || got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
