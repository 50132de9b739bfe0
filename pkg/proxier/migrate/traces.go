package migrate

import (
	"errors"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Traces are the marks of kube-proxy's iptables and ipvs modes in one family. A
// kube-proxy that starts while nftproxy holds its ports shows by nothing else.
type Traces struct {
	// Started says that its canary chain is there, which iptables mode makes
	// before it binds a port.
	Started bool
	// Loaded says that its Service chain is in use and has rules, which both modes write last.
	Loaded bool
}

// Any reports whether there is a trace at all.
func (t Traces) Any() bool { return t.Started || t.Loaded }

// NewSince reports whether t has a trace that before lacks.
func (t Traces) NewSince(before Traces) bool {
	return t.Started && !before.Started || t.Loaded && !before.Loaded
}

// ReadTraces looks in both back ends. It is cheap unless kube-proxy's rules are there.
func ReadTraces(conn *iptables.Conn, family model.Family) (t Traces, err error) {
	const canary, services = "KUBE-PROXY-CANARY", "KUBE-SERVICES"
	for _, backend := range iptables.Backends {
		mangle, mangleErr := conn.Read(iptables.ID{Backend: backend, Family: family, Name: iptables.Mangle}, canary)
		nat, natErr := conn.Read(iptables.ID{Backend: backend, Family: family, Name: iptables.NAT}, services)
		t.Started = t.Started || mangle.Has(canary)
		t.Loaded = t.Loaded || len(nat.Chains[services].Rules) > 0 && nat.Chains[services].References > 0
		err = errors.Join(err, mangleErr, natErr)
	}
	return t, err
}
