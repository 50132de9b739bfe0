package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/config/model"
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
	for _, family := range model.Families {
		for _, kind := range kubeProxySets {
			name := setPrefix[family] + kind.suffix
			set := ipset{name: name[:min(len(name), nl.IPSET_MAXNAMELEN-1)]}
			listing, err := netlink.IpsetList(set.name)
			if errors.Is(err, unix.ENOENT) {
				continue
			} else if err != nil {
				return nil, fmt.Errorf("read ipset %s: %w", set.name, err)
			}
			for _, e := range listing.Entries {
				switch {
				case e.Port == nil:
				case kind.nodePorts != 0:
					set.frontends = append(set.frontends, model.NodePort(family, kind.nodePorts, *e.Port))
				case kind.frontends && e.Protocol != nil:
					set.frontends = append(set.frontends, model.Frontend{Addr: toAddr(e.IP), Port: *e.Port, Protocol: model.Protocol(*e.Protocol)})
				}
			}
			sets = append(sets, set)
		}
	}
	return sets, nil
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
