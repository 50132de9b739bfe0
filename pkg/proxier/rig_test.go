package proxier

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"iter"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/healthcheck"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/health"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	// The command line is parsed later, and overrides these.
	if err := errors.Join(flag.Set("rapid.checks", "15"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	sandbox.Main(m)
}

var (
	errInjected = errors.New("injected fault")
	errNoAnswer = fmt.Errorf("%w: %w", nft.ErrOutOfSync, errInjected)
)

func defaultOptions() options.Proxy {
	return options.Proxy{
		NodeName: "here", Behavior: model.Behavior{StrictFilter: true}, DetectLocal: options.DetectNodeCIDR, MasqueradeBit: 14, ExternalIPs: true,
		NodePorts:  options.NodePortAddresses{CIDRs: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")}},
		SyncPeriod: 30 * time.Second, DefaultBalance: model.BalanceRandom,
	}
}

// A fault is a way for the next writes to fail.
type fault uint8

const (
	noFault       fault = iota
	failsOutright       // nothing is written
	failsHalfway        // a load stops after its first part
	losesAnswer         // everything is written, and reported as failed
	failsCleanup
	failsLater // the second call of Update
)

// faultyKernel is the real kernel, with faults on request.
type faultyKernel struct {
	*nft.Conn
	fault fault
	// lacks is the text of a statement for which the kernel has no module.
	lacks string

	loads, updates, cleanUps int
	elements                 int    // that updates wrote
	afterUpdate              func() // may be nil
	// unexpected holds real failures of updates, which a load would cover up.
	unexpected error
}

func (k *faultyKernel) refusal(d *rule.Delta) error {
	if k.lacks != "" {
		var text strings.Builder
		if err := rule.Print(&text, &rule.Delta{PutChains: d.PutChains}, 1); err != nil || strings.Contains(text.String(), k.lacks) {
			return unix.ENOENT
		}
	}
	return nil
}

func (k *faultyKernel) Update(d *rule.Delta) error {
	k.updates++
	if k.fault == failsOutright || k.fault == failsHalfway || k.fault == failsLater && k.updates == 2 {
		return errInjected
	}
	if err := k.refusal(d); err != nil {
		return err
	}
	err := k.Conn.Update(d)
	k.unexpected = errors.Join(k.unexpected, err)
	k.elements += d.Elements()
	if k.afterUpdate != nil {
		k.afterUpdate()
	}
	if k.fault == losesAnswer {
		return errNoAnswer
	}
	return err
}

func (k *faultyKernel) Load(parts iter.Seq[*rule.Delta], beforeSwitch func()) error {
	k.loads++
	if k.fault == failsOutright {
		return errInjected
	}
	var refused error
	err := k.Conn.Load(func(yield func(*rule.Delta) bool) {
		for part := range parts {
			refused = k.refusal(part)
			if refused == nil && !yield(part) {
				return
			}
			if refused != nil || k.fault == failsHalfway {
				// Enough to have what came before committed, and then an error.
				nowhere := rule.Element{Set: &rule.Set{Name: "nowhere", Key: []rule.Column{rule.PortColumn}}}
				yield(&rule.Delta{PutChains: padding, Add: []rule.Change[rule.Element]{{Object: nowhere}}})
				return
			}
		}
	}, beforeSwitch)
	switch {
	case refused != nil:
		return refused
	case k.fault == losesAnswer:
		return errNoAnswer
	}
	return err
}

var padding = func() []rule.Change[*rule.Chain] {
	c := &rule.Chain{Name: "padding"}
	for range 1500 {
		c.Rules = append(c.Rules, rule.Rule{rule.Return{}})
	}
	return []rule.Change[*rule.Chain]{{Object: c}}
}()

func (k *faultyKernel) DeleteStale() error {
	k.cleanUps++
	if k.fault == failsCleanup {
		return errInjected
	}
	return k.Conn.DeleteStale()
}

func (k *faultyKernel) Try(d *rule.Delta) error {
	if err := k.refusal(d); err != nil {
		return err
	}
	return k.Conn.Try(d)
}

// rig is a proxier whose loop the test turns by hand.
type rig struct {
	*Proxier
	kernel   *faultyKernel
	registry *prometheus.Registry
	events   []model.Problem
}

func newRig(t lab.TB, ns *sandbox.NetNS, o options.Proxy) *rig {
	r := &rig{kernel: new(faultyKernel), registry: prometheus.NewRegistry()}
	if err := ns.Do(func() (err error) { r.kernel.Conn, err = nft.Open(); return err }); err != nil {
		t.Fatalf("%v", err)
	}
	m := metrics.New(r.registry, "test")
	r.Proxier = New(Config{
		Options: o, Host: AnyHost, Kernel: r.kernel,
		Metrics: m, Health: healthcheck.NewNode(o.SyncPeriod, m),
		Warn: func(_ model.Name, _ string, p model.Problem) { r.events = append(r.events, p) },
	})
	ports := health.New(r.health, r.Warn)
	r.AddWorkers(ports)
	t.Cleanup(func() {
		ports.Close()
		r.kernel.Close()
	})
	return r
}

func (r *rig) listed() {
	for _, resource := range model.RequiredResources {
		r.Tracker.OnSynced(resource)
	}
}

func (r *rig) mustSync(t lab.TB) {
	t.Helper()
	if err := errors.Join(r.sync(context.Background()), r.kernel.unexpected); err != nil {
		t.Fatalf("sync: %v", err)
	}
	if r.loop.planner.Behind() {
		r.mustSync(t)
	}
}
