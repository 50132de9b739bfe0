package query

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/healthcheck"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/deadnodes"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/retry"
)

// Status is how a daemon is doing at one time.
type Status struct {
	Version string       `json:"version"`
	Node    string       `json:"node"`
	Mode    options.Mode `json:"mode"`
	Time    time.Time    `json:"time"`
	healthcheck.Snapshot
	proxier.History
	// Waiting is set while the daemon leaves the node to kube-proxy.
	Waiting *Waiting `json:"waiting,omitempty"`

	// Source names the API server or the manifests.
	Source string `json:"source"`
	// Listed is set once the first lists have arrived.
	Listed  bool              `json:"listed"`
	Watches []model.Staleness `json:"watches,omitempty"`

	proxier.Totals
	// Pending counts the Services whose changes no sync has taken yet.
	Pending  int       `json:"pending"`
	Problems []Problem `json:"problems,omitempty"`
	// WithoutEndpoints lists the Services that reject connections to some port.
	WithoutEndpoints []model.Name `json:"withoutEndpoints,omitempty"`
	// SetAside lists the nodes that get no new connections, because they seem dead.
	SetAside []deadnodes.DeadNode `json:"setAside,omitempty"`
	// Refusing lists the endpoints that have refused a connection in the last minute.
	Refusing []retry.Refusing `json:"refusing,omitempty"`
	// NoRetries says why refused connections are not retried, although --retry-refused is on.
	NoRetries string `json:"noRetries,omitempty"`
}

// Waiting says why a daemon does not serve.
type Waiting struct {
	// KubeProxy is nil if none is running, but one is expected.
	KubeProxy *migrate.KubeProxy `json:"kubeProxy,omitempty"`
	// Until is when the daemon takes over, unless the expected kube-proxy starts first.
	Until time.Time `json:"until,omitzero"`
}

func (w *Waiting) String() string {
	if w.KubeProxy != nil {
		return w.KubeProxy.String()
	}
	return "kube-proxy was here a moment ago, and may be starting"
}

// Problem is one problem of one Service.
type Problem struct {
	Service model.Name `json:"service"`
	model.Problem
}

// AddServices fills in all that is about Services.
func (s *Status) AddServices(view *proxier.View) {
	summary := view.Summary()
	s.Totals, s.Listed, s.Pending = summary.Totals, summary.Listed, summary.Pending
	for _, name := range slices.SortedFunc(maps.Keys(summary.Problems), model.Name.Compare) {
		for _, p := range summary.Problems[name] {
			s.Problems = append(s.Problems, Problem{name, p})
		}
	}
	s.WithoutEndpoints = view.Names(func(p *ruleset.ServiceRules) bool {
		return slices.ContainsFunc(p.Plan.Ports, func(port plan.Port) bool { return !port.HasEndpoints })
	})
}

// Facts returns what the plugin compares between nodes: health, version and problems, but not times or totals.
func (s *Status) Facts() (f screen.Facts) {
	// For this long after a node has repaired its rules, the plugin shows it in another group than the other nodes.
	const recently = 30 * time.Minute
	f.Add(s.Version, s.Mode, s.Ready, s.Live, s.Healthy, s.NodeEligible, s.Listed, s.WithoutEndpoints)
	f.Add(s.Waiting != nil, s.Time.Sub(s.LastRepair) < recently, len(s.stale()) > 0)
	f.AddMessage(s.LastError)
	f.AddMessage(s.Unserved)
	for _, p := range s.Problems {
		f.Add(p.Service, p.Reason)
	}
	return f
}

// Print writes one screen for people or, with all, as many as it takes.
func (s *Status) Print(out *screen.Screen, all bool) {
	maxProblems, maxNames := screen.Limit(8, all), screen.Limit(5, all)
	verdict := screen.Good.Text("READY")
	if !s.Ready {
		verdict = screen.Bad.Text("NOT READY")
	}
	out.Block(
		screen.Row{verdict, screen.Heading.Textf("nftproxy %s on node %s, in %s mode", s.Version, s.Node, s.Mode)},
		screen.Row{screen.Blank, screen.Plain.Text(s.summary())})
	if s.Waiting != nil {
		return // the ports and the rules are not this daemon's
	}

	row := func(label string, value screen.Cell) screen.Row { return screen.Row{screen.Heading.Text(label), value} }
	rows := []screen.Row{
		row("healthz", s.health()), row("last sync", s.lastSync()), row("pending", s.pending()), row("source", s.source()),
		row("rules", screen.Plain.Textf("%s, %s, %s",
			model.Count(s.Services, "Service"), model.Count(s.Frontends, "frontend"), model.Count(s.Endpoints, "endpoint"))),
		row("repairs", s.repairs()),
	}
	if len(s.WithoutEndpoints) > 0 {
		rows = append(rows, row("no endpoints", screen.Doubt.Text(screen.List(s.WithoutEndpoints, maxNames))))
	}
	if s.NoRetries != "" {
		rows = append(rows, row("no retries", screen.Doubt.Text(s.NoRetries)))
	}
	refusing, more := screen.Cut(s.Refusing, maxNames, "endpoints", screen.Blank)
	for _, r := range refusing {
		rows = append(rows, row("refusing", screen.Doubt.Textf("%s of %s: %s, the last %v ago",
			r.Endpoint, r.Service, model.Count(r.Count, "connection"), s.since(r.Last))))
	}
	rows = append(rows, more...)
	setAside, more := screen.Cut(s.SetAside, maxNames, "nodes", screen.Blank)
	for _, v := range setAside {
		rows = append(rows, row("set aside", screen.Doubt.Textf("%s, for %v: %s", v.Node, s.since(v.Since), v.Evidence)))
	}
	out.Block(append(rows, more...)...)

	rows = nil
	problems, more := screen.Cut(s.Problems, maxProblems, "problems")
	for _, p := range problems {
		rows = append(rows, screen.Row{screen.Plain.Text(p.Service.String()), screen.Doubt.Text(p.Message)})
	}
	out.Table(append(rows, more...), "SERVICE", "PROBLEM")
}

func (s *Status) summary() string {
	switch {
	case s.Waiting != nil && s.Waiting.KubeProxy == nil:
		return fmt.Sprintf("waiting: %s; taking over in %v", s.Waiting, rounded(max(0, s.Waiting.Until.Sub(s.Time))))
	case s.Waiting != nil:
		return "waiting: " + s.Waiting.String()
	case s.LastError != "":
		return "syncs are failing: " + s.LastError
	case s.Unserved != "":
		return s.Unserved
	case !s.Listed && len(s.stale()) > 0 && s.Inherited:
		return OutOfTouch(s.Source, s.Watches) + "; earlier rules serve meanwhile"
	case !s.Listed && len(s.stale()) > 0:
		return OutOfTouch(s.Source, s.Watches)
	case !s.Listed && s.Inherited:
		return "waiting for the first lists of objects; earlier rules serve meanwhile"
	case !s.Listed:
		return "waiting for the first lists of objects"
	case s.LastSync.IsZero():
		return "the first sync is under way"
	case !s.Live:
		return "a change has waited for more than twice syncPeriod"
	case len(s.stale()) > 0:
		return OutOfTouch(s.Source, s.Watches) + "; the last known state serves meanwhile"
	case len(s.SetAside) > 0:
		return "the rules are in place, with " + model.Count(len(s.SetAside), "node") + " set aside"
	case len(s.Problems) > 0:
		return "the rules are in place, with " + model.Count(len(s.Problems), "problem")
	}
	return "the rules are in place"
}

// OutOfTouch says why some watch is stale, or is empty if none is.
func OutOfTouch(server string, watches []model.Staleness) (reason string) {
	for _, w := range watches {
		switch {
		case w.Error != "":
			return fmt.Sprintf("out of touch with the API server at %s: %s", server, w.Error)
		case w.Seconds > 0:
			reason = fmt.Sprintf("waiting for the API server at %s to send %s", server, w.Resource)
		}
	}
	return reason
}

func (s *Status) since(t time.Time) time.Duration { return rounded(s.Time.Sub(t)) }

func rounded(d time.Duration) time.Duration {
	if d < time.Second {
		return d.Round(time.Millisecond)
	}
	return d.Round(time.Second)
}

func (s *Status) health() screen.Cell {
	switch {
	case s.Healthy:
		return screen.Good.Text("200")
	case s.Ready && !s.NodeEligible:
		return screen.Bad.Text("503: the Node is missing, being deleted or tainted by the autoscaler")
	}
	return screen.Bad.Text("503")
}

func (s *Status) lastSync() screen.Cell {
	if s.LastSync.IsZero() {
		return screen.Bad.Text("never")
	}
	return screen.Plain.Textf("%v ago", s.since(s.LastSync))
}

func (s *Status) pending() screen.Cell {
	switch {
	case s.PendingSince.IsZero() && s.Pending == 0:
		return screen.Plain.Text("nothing")
	case s.PendingSince.IsZero():
		return screen.Doubt.Text(model.Count(s.Pending, "Service"))
	case s.Pending == 0:
		return screen.Doubt.Textf("a sync, for %v", s.since(s.PendingSince))
	}
	return screen.Doubt.Textf("%s, the oldest for %v", model.Count(s.Pending, "Service"), s.since(s.PendingSince))
}

func (s *Status) stale() (watches []string) {
	for _, w := range s.Watches {
		if w.Seconds > 0 {
			watches = append(watches, fmt.Sprintf("%s %v", w.Resource, rounded(time.Duration(w.Seconds*float64(time.Second)))))
		}
	}
	return watches
}

func (s *Status) source() screen.Cell {
	if stale := s.stale(); len(stale) > 0 {
		return screen.Bad.Textf("%s; stale: %s", s.Source, strings.Join(stale, ", "))
	}
	if len(s.Watches) > 0 {
		return screen.Plain.Textf("%s; no watch is stale", s.Source)
	}
	return screen.Plain.Text(s.Source)
}

func (s *Status) repairs() screen.Cell {
	if s.Repairs == 0 {
		return screen.Plain.Text("none")
	}
	return screen.Doubt.Textf("%d, the last %v ago; the log names who changed the rules", s.Repairs, s.since(s.LastRepair))
}
