package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// maxTargetLength is the length of the longest DNS name.
const maxTargetLength = 253

// Query is a question as the user put it.
type Query struct {
	Target string
	// From is the client, or the zero Addr for every kind of client.
	From netip.Addr
	// Traffic asks a daemon for [Report.AddTraffic] too.
	Traffic bool
}

// Check returns an error unless q can be asked.
func (q Query) Check() error {
	_, err := q.parse()
	return err
}

// target is a name or else a destination. Its zero fields match anything.
type target struct {
	name     model.Name
	addr     netip.Addr
	port     uint16 // without addr, a NodePort
	protocol model.Protocol
}

func (q Query) parse() (target, error) {
	text := strings.ToLower(strings.TrimSpace(q.Target))
	if len(text) > maxTargetLength {
		return target{}, fmt.Errorf("the target has %d bytes, and the limit is %d", len(text), maxTargetLength)
	}
	t, ok := parseDestination(text)
	if !ok {
		t, ok = parseName(text)
	}
	switch {
	case !ok:
		return t, fmt.Errorf("%q is not namespace/name, IP:port or a NodePort from 1 to 65535", q.Target)
	case t.addr.IsValid() && q.From.IsValid() && t.addr.Is4() != q.From.Is4():
		return t, fmt.Errorf("%s cannot connect to %s: they are of different IP families", q.From, t.addr)
	}
	return t, nil
}

// parseDestination reads IP, IP:port or port, and then /protocol.
func parseDestination(text string) (t target, ok bool) {
	text, protocol, hasProtocol := strings.Cut(text, "/")
	t.protocol, ok = model.ParseProtocol(strings.ToUpper(protocol))
	if hasProtocol && !ok {
		return t, false
	}
	t.addr, ok = model.ParseAddr(text)
	if ok {
		return t, true
	}
	if both, err := netip.ParseAddrPort(text); err == nil {
		t.addr, t.port = both.Addr().Unmap().WithZone(""), both.Port()
		return t, t.port != 0
	}
	port, err := strconv.ParseUint(strings.TrimPrefix(text, ":"), 10, 16)
	t.port = uint16(port)
	return t, err == nil && port != 0
}

// parseName reads namespace/name, name, or a DNS name such as name.namespace.svc.
func parseName(text string) (t target, ok bool) {
	if namespace, name, found := strings.Cut(text, "/"); found {
		t.name = model.Name{Namespace: namespace, Name: name}
	} else {
		labels := append(strings.Split(text, "."), "")
		t.name = model.Name{Namespace: labels[1], Name: labels[0]}
	}
	mistypedAddress := strings.Trim(text, "0123456789./-") == "" || strings.Contains(text, ":")
	return t, t.name.Name != "" && !mistypedAddress
}

func (t target) isName() bool { return t.name.Name != "" }

// hasName ignores the namespace.
func (t target) hasName(p *ruleset.ServiceRules) bool { return p.Plan.Service.Name.Name == t.name.Name }

func (t target) isAddressAndPort() bool { return t.addr.IsValid() && t.port != 0 }

func (t target) hasPort(number uint16, protocol model.Protocol) bool {
	return number != 0 && (t.port == 0 || t.port == number) && (t.protocol == 0 || t.protocol == protocol)
}

func (t target) hasFamily(family model.Family) bool {
	return !t.addr.IsValid() || model.FamilyOf(t.addr) == family
}

// covers reports whether f is among what t asks about. nodePorts says that t's
// address, if it has one, is to be taken for the node's.
func (t target) covers(f model.Frontend, nodePorts bool) bool {
	switch {
	case t.isName():
		return true
	case nodePorts:
		return f.IsNodePort() && t.hasFamily(f.Family()) && t.hasPort(f.Port, f.Protocol)
	}
	return f.Addr == t.addr && t.hasPort(f.Port, f.Protocol)
}

// isWantedBy is covers for a Service's spec, whether or not that has led to rules.
func (t target) isWantedBy(svc *model.Service, nodePorts bool) bool {
	if nodePorts {
		return t.hasPort(svc.HealthCheckNodePort, model.TCP) ||
			slices.ContainsFunc(svc.Ports, func(p model.ServicePort) bool { return t.hasPort(p.NodePort, p.Protocol) })
	}
	for _, addrs := range [...][]netip.Addr{svc.ClusterIPs, svc.LoadBalancerIPs, svc.ExternalIPs, svc.ProxyModeIPs} {
		if slices.Contains(addrs, t.addr) {
			// The ports of an ignored Service are not known.
			return svc.Ignored != "" ||
				slices.ContainsFunc(svc.Ports, func(p model.ServicePort) bool { return t.hasPort(p.Port, p.Protocol) })
		}
	}
	return false
}
