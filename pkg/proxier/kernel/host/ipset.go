package host

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// kubeProxySets lists the IPVS mode's ipsets. Those with a protocol hold node
// ports; those that list frontends hold an address, a protocol and a port.
var kubeProxySets = []struct {
	suffix    string
	frontends bool
	nodePorts model.Protocol
}{
	{suffix: "CLUSTER-IP", frontends: true},
	{suffix: "EXTERNAL-IP", frontends: true},
	{suffix: "EXTERNAL-IP-LOCAL", frontends: true},
	{suffix: "LOAD-BALANCER", frontends: true},
	{suffix: "NODE-PORT-SCTP-HASH", frontends: true},
	{suffix: "NODE-PORT-TCP", nodePorts: model.TCP},
	{suffix: "NODE-PORT-UDP", nodePorts: model.UDP},
	{suffix: "NODE-PORT-LOCAL-TCP"},
	{suffix: "NODE-PORT-LOCAL-UDP"},
	{suffix: "NODE-PORT-LOCAL-SCTP-HASH"},
	{suffix: "LOAD-BALANCER-FW"},
	{suffix: "LOAD-BALANCER-LOCAL"},
	{suffix: "LOAD-BALANCER-SOURCE-IP"},
	{suffix: "LOAD-BALANCER-SOURCE-CIDR"},
	{suffix: "HEALTH-CHECK-NODE-PORT"},
	{suffix: "LOOP-BACK"},
	{suffix: "IPVS-IPS"},
}

var setPrefix = model.PerFamily[string]{"KUBE-", "KUBE-6-"}

// ipset is one of kube-proxy's sets, and the IPVS services that it vouches for.
type ipset struct {
	name      string
	frontends []model.Frontend
}

func findIPSets() (sets []ipset, err error) {
	// A request would load the module.
	if _, err := os.Stat("/sys/module/ip_set"); err != nil {
		return nil, nil
	}
	conn, err := mdnetlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("reach ipset: %w", err)
	}
	defer conn.Close()
	for _, family := range model.Families {
		for _, kind := range kubeProxySets {
			name := setPrefix[family] + kind.suffix
			set := ipset{name: name[:min(len(name), nl.IPSET_MAXNAMELEN-1)]}
			members, err := listIPSet(conn, set.name)
			switch {
			case errors.Is(err, unix.ENOENT):
				continue
			case err != nil:
				return nil, fmt.Errorf("read ipset %s: %w", set.name, err)
			case kind.frontends:
				set.frontends = members
			case kind.nodePorts != 0:
				for _, m := range members {
					set.frontends = append(set.frontends, model.NodePort(family, kind.nodePorts, m.Port))
				}
			}
			sets = append(sets, set)
		}
	}
	return sets, nil
}

// listIPSet does not use the library's listing, which writes to standard error
// about each attribute that is newer than it is.
func listIPSet(conn *mdnetlink.Conn, name string) (members []model.Frontend, err error) {
	e := mdnetlink.NewAttributeEncoder()
	e.Uint8(nl.IPSET_ATTR_PROTOCOL, nl.IPSET_PROTOCOL)
	e.String(nl.IPSET_ATTR_SETNAME, name)
	attrs, err := e.Encode()
	if err != nil {
		return nil, err
	}
	replies, err := conn.Execute(mdnetlink.Message{
		Header: mdnetlink.Header{Type: unix.NFNL_SUBSYS_IPSET<<8 | nl.IPSET_CMD_LIST, Flags: mdnetlink.Request | mdnetlink.Dump},
		Data:   append(make([]byte, subsystemHeaderSize), attrs...),
	})
	for _, reply := range replies {
		more, err := decodeMembers(reply.Data)
		if err != nil {
			return nil, err
		}
		members = append(members, more...)
	}
	return members, err
}

func decodeMembers(message []byte) (members []model.Frontend, err error) {
	err = decodeNested(message, nl.IPSET_ATTR_ADT, func(list *mdnetlink.AttributeDecoder) error {
		list.ByteOrder = binary.BigEndian
		for list.Next() {
			list.Nested(func(d *mdnetlink.AttributeDecoder) error {
				members = append(members, decodeMember(d))
				return nil
			})
		}
		return nil
	})
	return members, err
}

func decodeMember(d *mdnetlink.AttributeDecoder) (member model.Frontend) {
	for d.Next() {
		switch d.Type() {
		case nl.IPSET_ATTR_IP:
			d.Nested(func(d *mdnetlink.AttributeDecoder) error {
				if d.Next() {
					member.Addr = toAddr(d.Bytes())
				}
				return nil
			})
		case nl.IPSET_ATTR_PORT:
			member.Port = d.Uint16()
		case nl.IPSET_ATTR_PROTO:
			member.Protocol = model.Protocol(d.Uint8())
		}
	}
	return member
}

// destroyIPSets waits a little for sets that are in use: the kernel frees a
// deleted rule, and its hold on a set, some time after the commit.
func destroyIPSets(ctx context.Context, sets []ipset) (err error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	for _, set := range sets {
		failure := netlink.IpsetDestroy(set.name)
		for errors.Is(failure, nl.IPSetError(nl.IPSET_ERR_BUSY)) && ctx.Err() == nil {
			time.Sleep(20 * time.Millisecond)
			failure = netlink.IpsetDestroy(set.name)
		}
		if failure != nil && err == nil {
			err = fmt.Errorf("destroy ipset %s, which a rule may still use: %w", set.name, failure)
		}
	}
	return err
}
