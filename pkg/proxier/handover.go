package proxier

import (
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// An IP family is served once its packets reach our rules. In nftables mode that takes only a load. In iptables and
// ipvs modes it also takes the gate: the iptables rules that lead to our table, which the firewall worker writes.
// Until a family is served, the rules of an earlier mode or version stay hooked, and if any Service uses the family,
// the node is not ready.

// The bounds of the pause before a clean-up that failed is tried again.
const firstCleanupRetry, lastCleanupRetry = time.Second, 5 * time.Minute

var errNoModule = errors.New("the kernel lacks a module that the log names")

// SetGates takes the firewall worker's report: for each family, why its gate is not in iptables. The error is nil if
// the gate is there, or the mode has none.
func (p *Proxier) SetGates(gateErrors model.PerFamily[error]) {
	p.mu.Lock()
	changed := fmt.Sprint(gateErrors) != fmt.Sprint(p.gateErrors)
	p.gateErrors = gateErrors
	p.mu.Unlock()
	if changed {
		p.runner.Wake()
	}
}

// Served reports which families' packets reach our rules.
func (p *Proxier) Served() (served model.PerFamily[bool]) {
	for family, err := range p.obstacles() {
		served[family] = err == nil
	}
	return served
}

// obstacles says why each family is not served, or has nil for one that is.
func (p *Proxier) obstacles() model.PerFamily[error] {
	p.mu.Lock()
	why := p.gateErrors
	p.mu.Unlock()
	for family, hasRules := range p.View.Host().Families {
		if !hasRules {
			why[family] = errNoModule
		}
	}
	return why
}

// retireOldRules unhooks the tables of other modes and versions in each family that we serve. They could otherwise
// translate a packet before our rules do.
func (p *Proxier) retireOldRules() error {
	for _, family := range model.FamiliesIn(p.Served()) {
		retired, err := p.kernel.Retire(family)
		if err != nil {
			return fmt.Errorf("unhook the rules of another mode or version: %w", err)
		}
		if retired {
			p.loop.cleanUpAt = time.Now()
		}
	}
	return nil
}

// reportUnserved keeps the node unready while a family that the host has, and that Services use, is not served.
func (p *Proxier) reportUnserved() {
	var unserved error
	var families model.PerFamily[bool]
	used := p.View.Installed().Totals.byFamily
	for family, err := range p.obstacles() {
		if err != nil && p.loop.in.host.Families[family] && used[family] > 0 {
			unserved = errors.Join(unserved, fmt.Errorf("%s is not served: %w", model.Family(family), err))
			families[family] = true
		}
	}
	p.health.SetUnserved(families)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.history.Unserved = ""
	if unserved != nil {
		p.history.Unserved = unserved.Error()
	}
}

// afterLoad does the work of a load that can wait until the new rules serve.
func (p *Proxier) afterLoad() {
	// Stale conntrack entries may lead to frontends that we never planned: those of Services that were deleted while
	// no proxy ran, and those that another program added. Only the replaced rules list them.
	replaced, err := p.kernel.Replaced(ruleset.Frontends)
	if err != nil {
		klog.ErrorS(err, "Cannot read all of the earlier rules, so flows of Services that have gone may linger")
	}
	p.retire(slices.DeleteFunc(replaced, p.View.hasFrontend)...)
	p.loop.cleanUpAt = time.Now()
	go debug.FreeOSMemory() // a load allocates several times the memory that stays in use
}

// cleanUp deletes the chains and sets that a load has replaced, if that is due. This only frees kernel memory, so a
// failure does not fail the sync, which would slow down later changes. It is retried with a back-off of its own.
func (p *Proxier) cleanUp() {
	l := &p.loop
	if l.cleanUpAt.IsZero() || time.Now().Before(l.cleanUpAt) {
		return
	}
	err := p.kernel.DeleteStale()
	if err == nil {
		l.cleanUpAt, l.cleanUpPause = time.Time{}, 0
		return
	}
	l.cleanUpPause = min(max(2*l.cleanUpPause, firstCleanupRetry), lastCleanupRetry)
	l.cleanUpAt = time.Now().Add(l.cleanUpPause)
	p.metrics.CleanupFailed()
	klog.ErrorS(err, "Cannot delete unused chains and sets yet, and will retry")
}
