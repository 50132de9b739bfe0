package conntrack

import (
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Status is how a flow's target stands with a frontend.
type Status uint8

// The answers of [Services.Lookup].
const (
	Unknown    Status = iota // there is no such frontend
	Serving                  // the target is a serving endpoint of the frontend
	NotServing               // the target is not, but others are
	Empty                    // nothing serves the frontend
)

// Services describes the rules that are in the kernel now. It is asked about
// each flow, from several goroutines and while the sync loop runs.
type Services interface {
	// Lookup is given the address that a flow's packets go to. That is the
	// frontend's own if the flow was never translated.
	Lookup(f model.Frontend, target netip.AddrPort) Status
	// IsNodePortAddress reports whether NodePorts answer on an address. It must
	// be false for other hosts' addresses, whatever nodePortAddresses says.
	IsNodePortAddress(netip.Addr) bool
	// CatchUp waits until the answers cover every commit that has begun.
	CatchUp()
}

// stale reports whether the rules would no longer send a flow where it goes.
// retired reports whether a frontend that is unknown now used to be ours.
func stale(f flow, services Services, retired func(model.Frontend) bool) bool {
	frontend := model.Frontend{Addr: f.Destination.Addr(), Port: f.Destination.Port(), Protocol: f.Protocol}
	if status := services.Lookup(frontend, f.Target); status != Unknown {
		return status != Serving
	}
	translated := f.Target != f.Destination
	if !frontend.Addr.IsLoopback() && services.IsNodePortAddress(frontend.Addr) {
		nodePort := model.NodePort(frontend.Family(), f.Protocol, frontend.Port)
		switch services.Lookup(nodePort, f.Target) {
		case Serving:
			return false
		case NotServing:
			return true
		case Empty:
			return translated // an untranslated flow may belong to a socket on the host
		case Unknown:
			if translated && retired(nodePort) {
				return true
			}
		}
	}
	return translated && retired(frontend)
}
