// Package target parses the TARGET argument of the commands, and matches it against Services and frontends. The kubectl
// plugin imports it, so it must build on any operating system.
package target

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Help lists the forms of a target.
const Help = `TARGET is a Service, as in web, svc/web, shop/web, web:80 or web:http; or an IP, IP:port or
NodePort. An address or port may end in /tcp, /udp or /sctp.`

// maxLength is the length of the longest DNS name.
const maxLength = 253

// kinds are kubectl's words for a Service, as in svc/web.
var kinds = []string{"svc", "service", "services"}

// Target is a Service's name or else a destination. Its zero fields match anything.
type Target struct {
	Name model.Name
	Addr netip.Addr
	// Port is a NodePort if there is neither Name nor Addr.
	Port uint16
	// PortName is set instead of Port for a target such as web:http.
	PortName string
	Protocol model.Protocol
}

// Parse reads a target.
func Parse(given string) (Target, error) {
	text := strings.ToLower(strings.TrimSpace(given))
	if len(text) > maxLength {
		return Target{}, fmt.Errorf("the target has %d bytes, and the limit is %d", len(text), maxLength)
	}
	t, ok := parseDestination(text)
	if !ok {
		t, ok = parseName(text)
	}
	if !ok {
		return t, fmt.Errorf("%q is not namespace/name, name:port, IP:port or a NodePort from 1 to 65535", given)
	}
	return t, nil
}

// parseDestination reads IP, IP:port or port, and then /protocol.
func parseDestination(text string) (t Target, ok bool) {
	text, t.Protocol, ok = cutProtocol(text)
	if !ok {
		return t, false
	}
	t.Addr, ok = model.ParseAddr(text)
	if ok {
		return t, true
	}
	if both, err := netip.ParseAddrPort(text); err == nil {
		t.Addr, t.Port = both.Addr().Unmap().WithZone(""), both.Port()
		return t, t.Port != 0
	}
	t.Port = parsePort(strings.TrimPrefix(text, ":"))
	return t, t.Port != 0
}

// parseName reads namespace/name, svc/name, name, or a DNS name such as name.namespace.svc, and then :port/protocol.
func parseName(text string) (t Target, ok bool) {
	text, port, hasPort := strings.Cut(text, ":")
	if hasPort {
		port, t.Protocol, ok = cutProtocol(port)
		t.Port = parsePort(port)
		if t.Port == 0 {
			t.PortName = port
			ok = ok && isPortName(port)
		}
		if !ok {
			return t, false
		}
	}
	switch first, name, qualified := strings.Cut(text, "/"); {
	case qualified && slices.Contains(kinds, first):
		t.Name.Name = name
	case qualified:
		t.Name = model.Name{Namespace: first, Name: name}
	default:
		labels := append(strings.Split(text, "."), "")
		t.Name = model.Name{Namespace: labels[1], Name: labels[0]}
	}
	return t, t.Name.Name != "" && !isNumeric(text)
}

// isNumeric reports whether a name is more likely a mistyped address or number.
func isNumeric(text string) bool { return strings.Trim(text, "0123456789./-") == "" }

func isPortName(portName string) bool {
	return !isNumeric(portName) && len(validation.IsDNS1123Label(portName)) == 0
}

func cutProtocol(text string) (rest string, protocol model.Protocol, ok bool) {
	rest, name, found := strings.Cut(text, "/")
	if !found {
		return rest, 0, true
	}
	protocol, ok = model.ParseProtocol(strings.ToUpper(name))
	return rest, protocol, ok
}

// parsePort returns zero for what is no port.
func parsePort(text string) uint16 {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil {
		return 0
	}
	return uint16(port)
}

// String writes t so that Parse reads it back.
func (t Target) String() string {
	text := t.Name.Name
	switch {
	case slices.Contains(kinds, t.Name.Namespace):
		text += "." + t.Name.Namespace
	case t.Name.Namespace != "":
		text = t.Name.String()
	}
	switch {
	case t.IsAddressAndPort():
		text = netip.AddrPortFrom(t.Addr, t.Port).String()
	case t.Addr.IsValid():
		text = t.Addr.String()
	case t.Port != 0:
		text = strings.TrimPrefix(fmt.Sprint(text, ":", t.Port), ":")
	case t.PortName != "":
		text += ":" + t.PortName
	}
	if t.Protocol != 0 {
		text += "/" + strings.ToLower(t.Protocol.String())
	}
	return text
}

// IsName reports whether t names a Service.
func (t Target) IsName() bool { return t.Name.Name != "" }

// IsAddressAndPort reports whether t is one place to connect to.
func (t Target) IsAddressAndPort() bool { return t.Addr.IsValid() && t.Port != 0 }

// HasFamily reports whether t can be about an IP family.
func (t Target) HasFamily(family model.Family) bool {
	return !t.Addr.IsValid() || model.FamilyOf(t.Addr) == family
}

func (t Target) hasPort(number uint16, protocol model.Protocol) bool {
	return number != 0 && (t.Port == 0 || t.Port == number) && (t.Protocol == 0 || t.Protocol == protocol)
}

// HasServicePort reports whether t is about a port of its Service. nodePorts says that
// t's number is a NodePort, and its address, if it has one, a node's.
func (t Target) HasServicePort(p model.ServicePort, nodePorts bool) bool {
	if nodePorts {
		return t.hasPort(p.NodePort, p.Protocol)
	}
	return t.hasPort(p.Port, p.Protocol) && (t.PortName == "" || t.PortName == p.Name)
}

// Covers reports whether f matches the address, port and protocol of t. nodePorts is as for [Target.HasServicePort].
func (t Target) Covers(f model.Frontend, nodePorts bool) bool {
	if nodePorts {
		return f.IsNodePort() && t.HasFamily(f.Family()) && t.hasPort(f.Port, f.Protocol)
	}
	return f.Addr == t.Addr && t.hasPort(f.Port, f.Protocol)
}

// IsWantedBy reports whether a Service's spec or status lists the address and port of t. The Service may still have no
// rules for them, as when another Service has the same address.
func (t Target) IsWantedBy(svc *model.Service, nodePorts bool) bool {
	hasPort := func(p model.ServicePort) bool { return t.HasServicePort(p, nodePorts) }
	if nodePorts {
		return t.hasPort(svc.HealthCheckNodePort, model.TCP) || slices.ContainsFunc(svc.Ports, hasPort)
	}
	for _, addrs := range [...][]netip.Addr{svc.ClusterIPs, svc.LoadBalancerIPs, svc.ExternalIPs, svc.ProxyModeIPs} {
		if slices.Contains(addrs, t.Addr) {
			// The ports of an ignored Service are not known.
			return svc.Ignored != "" || slices.ContainsFunc(svc.Ports, hasPort)
		}
	}
	return false
}
