package daemon

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// Prepare sets the sysctls, so that a later run needs only CAP_NET_ADMIN. Most
// Services work without them, so a failure is only logged.
func Prepare(ctx context.Context, o *options.Options) {
	host.TuneConntrack(o.Conntrack)
	sysctls := firewall.Sysctls{RouteLocalnet: o.Proxy.NodePorts.RouteLocalnet, IPForward: o.Proxy.Behavior.IPForward}
	if err := firewall.Prepare(ctx, sysctls); err != nil {
		klog.Warningf("Cannot set a sysctl: %v", err)
	}
}

// takeOver runs from the first sync until the daemon ends. It removes kube-proxy's leftovers from each family that
// our rules serve, and watches for a kube-proxy that starts again. before is kube-proxy's footprint from before that
// sync: only chains that appear later are a sign of a running kube-proxy.
func (d *daemon) takeOver(ctx context.Context, before model.PerFamily[migrate.Footprint], ipvsExclude []netip.Prefix) {
	var seen atomic.Pointer[model.PerFamily[migrate.Footprint]]
	seen.Store(&before)
	var cleared model.PerFamily[bool] // the families whose leftovers are gone or going
	stop := func() {}
	for ; ctx.Err() == nil; d.awaitFootprints(ctx, cleared != d.families) {
		now := d.footprints()
		last := seen.Swap(&now)
		if slices.ContainsFunc(model.Families[:], func(f model.Family) bool { return now[f].NewSince(last[f]) }) {
			stop() // stop removing leftovers, which may be the rules of a running kube-proxy
			d.offerPort(ctx)
			cleared = model.PerFamily[bool]{}
			seen.Store(new(d.footprints()))
		}
		if served := d.proxier.Served(); served != cleared && ctx.Err() == nil {
			stop()
			cleared = served
			stop = d.start(func(ctx context.Context) {
				migrate.TakeOver(ctx, migrate.Successor{
					Families: served, Mark: d.proxier.View.Host().Mark(), Exclude: ipvsExclude, Binds: d.ipvsAddresses.Binds,
				})
				// Look again, so that a chain that was just removed counts as new if it comes back.
				seen.Store(new(d.footprints()))
				// The firewall worker could not delete its unused chains while kube-proxy's leftovers jumped to them.
				d.firewall.Recheck()
				d.ipvsAddresses.Recheck()
			})
		}
	}
}

// awaitFootprints waits until kube-proxy's footprint may have changed: for the next poll of legacy iptables, or for a
// notice from iptables-nft. After a notice it waits out footprintPeriod, so that a burst of them causes one look. With
// eager it waits for just footprintPeriod, because the caller is also polling for a family to become served.
func (d *daemon) awaitFootprints(ctx context.Context, eager bool) {
	earliest := time.Now().Add(footprintPeriod)
	if !eager {
		select {
		case <-ctx.Done():
		case <-d.iptablesChanged:
		case <-time.After(iptables.UntilNextPoll(footprintPeriod)):
			return
		}
	}
	_ = runner.Sleep(ctx, time.Until(earliest)) // the caller checks ctx
}

// takeStock reads the rules that an earlier nftproxy or kube-proxy left, which serve until our first sync. It tells
// the health port which families have such rules, and gives the proxier the ids under which affinity records are
// stored. With answer it also opens the healthCheckNodePorts that those rules list. answer is false if a predecessor
// still answers there.
func (d *daemon) takeStock(footprints model.PerFamily[migrate.Footprint], answer bool) {
	var stored ruleset.StoredHealth
	var err error
	var inherited model.PerFamily[bool]
	stickyIDs := ruleset.StoredIDs{}
	for _, family := range model.FamiliesIn(d.families) {
		table, serving := d.servingTable(family, footprints[family])
		inherited[family] = serving || footprints[family].Serving
		if serving {
			for _, set := range []*rule.Set{ruleset.HealthChecks, ruleset.NodePortRanges} {
				err = errors.Join(err, d.reader.Elements(table, set, func(e rule.Element) { stored.Add(family, e) }))
			}
			for _, set := range ruleset.StickyIDMaps {
				err = errors.Join(err, d.reader.Elements(table, set, stickyIDs.Add))
			}
		}
		if footprints[family].Serving && !footprints[family].Gate {
			// kube-proxy has served since our table last did, so the affinity records there are out of date.
			err = errors.Join(err, d.conn.DeleteOwnTable(family))
		}
	}
	d.health.SetInherited(inherited)
	d.proxier.KeepStickyIDs(stickyIDs)
	addresses, addressErr := host.Addresses()
	d.proxier.SetAddresses(addresses) // the first load must not be without them
	if answer {
		d.healthPorts.Resume(stored, addresses)
	}
	if err := errors.Join(err, addressErr); err != nil {
		klog.ErrorS(err, "Cannot take stock of the earlier rules")
	}
}

// servingTable finds the nftables table, ours or kube-proxy's, that translates a family's packets. Our own table does
// so only while the gate is in iptables. After a read error it reports that there is none.
func (d *daemon) servingTable(family model.Family, footprint migrate.Footprint) (rule.Table, bool) {
	for _, name := range []rule.TableName{rule.SharedTable, rule.OwnTable} {
		serving, generation, _ := d.reader.Serving(name, family)
		if serving && (name == rule.SharedTable || footprint.Gate) {
			return rule.Table{Name: name, Family: family, Generation: generation}, true
		}
	}
	return rule.Table{}, false
}

// inheritedAffinity reads kube-proxy's affinity records.
func inheritedAffinity() ruleset.StickyClients {
	records, err := migrate.ReadAffinity()
	if err != nil {
		klog.ErrorS(err, "Some of kube-proxy's sticky clients may get another endpoint")
	}
	return records.Clients
}
