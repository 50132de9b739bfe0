package trace

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Account is what the daemon says should happen to connections to one destination. It is zero if no Service has that.
type Account struct {
	Service model.Name
	// Endpoints holds every address that the Service's connections may rightly go to.
	Endpoints map[netip.AddrPort]model.EndpointInfo
	// Translated is set if the rules should translate every new connection that they let pass.
	Translated bool
}

// Daemon is what a trace knows from the running nftproxy, and the means to ask it for more.
type Daemon struct {
	// Node is empty if no daemon runs.
	Node string
	// Accounts has an entry for each frontend of the target.
	Accounts map[model.Frontend]Account
	// Nodes is asked whose address an ICMP error came from.
	Nodes explain.NodeFinder
	// Explain is asked about the connections that the proxy's rules stopped.
	Explain func(explain.Query) (*explain.Report, error)
}

// Accounts takes what a trace needs from the explanation of its target.
func Accounts(r *explain.Report) map[model.Frontend]Account {
	accounts := map[model.Frontend]Account{}
	// The owner of a contested address is first in r.Services. Go backwards, so that its entry overwrites the others.
	for _, s := range slices.Backward(r.Services) {
		endpoints := map[netip.AddrPort]model.EndpointInfo{}
		for _, t := range s.Traffic {
			if t.Listed {
				endpoints[t.Address] = model.EndpointInfo{Pod: t.Pod, Node: t.Node, Zone: t.Zone}
			}
		}
		for _, a := range s.Addresses {
			translates := func(p explain.Path) bool { return p.Outcome == model.Forwarded && !p.Relayed }
			account := Account{s.Name, endpoints, slices.ContainsFunc(a.Paths, translates)}
			for _, addr := range a.On {
				accounts[model.Frontend{Addr: addr, Port: a.Port, Protocol: a.Protocol}] = account
			}
			// The entry for 0.0.0.0 or :: serves the node addresses that are not in a.On. The rules rightly leave
			// connections to those untranslated, so the judge must not report them as diverted.
			account.Translated = account.Translated && !a.IP.IsUnspecified()
			accounts[a.Frontend()] = account
		}
	}
	return accounts
}

func (d Daemon) account(f model.Frontend) Account {
	if account, found := d.Accounts[f]; found {
		return account
	}
	return d.Accounts[model.NodePort(f.Family(), f.Protocol, f.Port)]
}

// reason says why the rules do not forward a client's connections.
func (d Daemon) reason(client netip.Addr, to model.Frontend) string {
	r, err := d.Explain(explain.Query{Target: to.String(), From: client})
	switch {
	case err != nil:
		return err.Error()
	case r.Unserved != nil:
		return r.Unserved.Reason
	case r.Services[0].Verdict == explain.OK:
		return "its rules have changed since"
	}
	return r.Services[0].Summary
}
