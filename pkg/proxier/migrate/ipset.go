package migrate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// ipvsSets lists the ipsets of kube-proxy's ipvs mode. The contents of some show which IPVS services are
// kube-proxy's. For the names, and how NewIPSet derives and shortens those of IPv6, see
// https://github.com/kubernetes/kubernetes/blob/025f2834a128798cef30018a5e6a6ae82b5ad885/pkg/proxy/ipvs/ipset.go
var ipvsSets = []struct {
	suffix    string
	frontends bool           // it holds an address, a protocol and a port
	nodePorts model.Protocol // it holds node ports of this protocol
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

// findIPSets returns the names of kube-proxy's sets, and the frontends in them.
func findIPSets() (names []string, frontends map[model.Frontend]bool, err error) {
	if _, err := os.Stat("/sys/module/ip_set"); err != nil { // a request would load the module
		return nil, nil, nil
	}
	// The library writes a line to the standard logger for each attribute that it does not know, and newer kernels
	// send such attributes. See parseAttrData in https://github.com/vishvananda/netlink/blob/v1.3.1/ipset_linux.go
	defer log.SetOutput(log.Writer())
	log.SetOutput(io.Discard)

	frontends = map[model.Frontend]bool{}
	for _, family := range model.Families {
		for _, kind := range ipvsSets {
			name := model.PerFamily[string]{"KUBE-", "KUBE-6-"}[family] + kind.suffix
			name = name[:min(len(name), nl.IPSET_MAXNAMELEN-1)]
			set, err := netlink.IpsetList(name)
			if errors.Is(err, unix.ENOENT) {
				continue
			}
			if err != nil {
				return nil, nil, fmt.Errorf("read ipset %s: %w", name, err)
			}
			names = append(names, name)
			for _, e := range set.Entries {
				switch {
				case kind.frontends && e.Port != nil && e.Protocol != nil:
					frontends[model.Frontend{Addr: model.AddrOf(e.IP), Port: *e.Port, Protocol: model.Protocol(*e.Protocol)}] = true
				case kind.nodePorts != 0 && e.Port != nil:
					frontends[model.NodePort(family, kind.nodePorts, *e.Port)] = true
				}
			}
		}
	}
	return names, frontends, nil
}

// destroyIPSet waits a little for a set that is in use: the kernel frees a deleted
// rule, and its hold on a set, some time after the commit.
func destroyIPSet(ctx context.Context, name string) (err error) {
	_ = wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, 3*time.Second, true, func(context.Context) (bool, error) {
		err = netlink.IpsetDestroy(name)
		return !errors.Is(err, nl.IPSetError(nl.IPSET_ERR_BUSY)), nil
	})
	if err != nil {
		return fmt.Errorf("destroy ipset %s, which a rule may still use: %w", name, err)
	}
	return nil
}
