package compare

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"time"
)

// Each function here names the documented JSON fields that it compares. A field
// that is not named cannot split a group.

// recentRepair is how long a repair sets a node apart.
const recentRepair = 30 * time.Minute

type facts []string

func (f *facts) add(parts ...any) { *f = append(*f, fmt.Sprintln(parts...)) }

// Status compares health, version and problems, but not times or totals.
func Status(node string, report json.RawMessage) ([]string, error) {
	var r struct {
		Version, Mode, LastError                   string
		Ready, Live, Healthy, NodeEligible, Listed bool
		Waiting                                    *struct{}
		Time, LastRepair                           time.Time
		Watches                                    []struct{ StaleSeconds float64 }
		Problems                                   []struct{ Service, Reason string }
		WithoutEndpoints                           []string
	}
	if err := json.Unmarshal(report, &r); err != nil {
		return nil, err
	}
	var f facts
	f.add(r.Version, r.Mode, r.Ready, r.Live, r.Healthy, r.NodeEligible, r.Listed, generic(node, r.LastError))
	if r.Waiting != nil {
		f.add("waiting")
	}
	if r.Time.Sub(r.LastRepair) < recentRepair {
		f.add("repaired")
	}
	for _, w := range r.Watches {
		if w.StaleSeconds > 0 {
			f.add("stale")
		}
	}
	for _, p := range r.Problems {
		f.add("problem", p.Service, p.Reason)
	}
	f.add("without endpoints", r.WithoutEndpoints)
	return f, nil
}

type explainedService struct {
	Name, Verdict, Summary string
	Addresses              []struct {
		IP, Protocol string
		Port         uint16
		Paths        []struct{ From, Outcome string }
	}
	Pools []struct {
		Endpoints []netip.AddrPort
		Unused    []struct {
			IP   netip.Addr
			Port uint16
		}
	}
	Traffic []struct {
		Address, Probe string
		Silent         bool
	}
	Problems    []struct{ Reason string }
	Intercepted []string
}

// Explain compares verdicts, outcomes and the endpoints that a node knows of.
// Which of those it uses follows from its zone and its own pods.
func Explain(node string, report json.RawMessage) ([]string, error) {
	var r struct {
		Services []explainedService
		Unserved struct{ Outcome, Reason string }
	}
	if err := json.Unmarshal(report, &r); err != nil {
		return nil, err
	}
	var f facts
	f.add(r.Unserved.Outcome, generic(node, r.Unserved.Reason))
	for _, s := range r.Services {
		f.addService(node, s)
	}
	return f, nil
}

func (f *facts) addService(node string, s explainedService) {
	f.add(s.Name, s.Verdict, s.Problems)
	if s.Verdict != "ok" {
		f.add(s.Name, generic(node, s.Summary))
	}
	for _, a := range s.Addresses {
		for _, path := range a.Paths {
			f.add(s.Name, a.IP, a.Port, a.Protocol, path)
		}
	}
	for _, pool := range s.Pools {
		for _, e := range pool.Endpoints {
			f.add(s.Name, e)
		}
		for _, e := range pool.Unused {
			f.add(s.Name, netip.AddrPortFrom(e.IP, e.Port))
		}
	}
	for _, t := range s.Traffic {
		if t.Silent || t.Probe != "" && t.Probe != "answered" {
			f.add(s.Name, t)
		}
	}
	for _, by := range s.Intercepted {
		f.add(s.Name, generic(node, by))
	}
}

// Flows compares the endpoints that are silent or have left. All else is each node's own traffic.
func Flows(_ string, report json.RawMessage) ([]string, error) {
	var r struct {
		Services []struct {
			Name      string
			Endpoints []struct {
				Address      string
				Left, Silent bool
			}
		}
	}
	if err := json.Unmarshal(report, &r); err != nil {
		return nil, err
	}
	var f facts
	for _, s := range r.Services {
		for _, e := range s.Endpoints {
			if e.Left || e.Silent {
				f.add(s.Name, e)
			}
		}
	}
	return f, nil
}

// Doctor compares the findings that are not OK. The others describe the machine.
func Doctor(node string, report json.RawMessage) ([]string, error) {
	var r struct {
		Findings []struct{ Check, Level, Message string }
	}
	if err := json.Unmarshal(report, &r); err != nil {
		return nil, err
	}
	var f facts
	for _, finding := range r.Findings {
		if finding.Level != "ok" {
			f.add(finding.Check, finding.Level, generic(node, finding.Message))
		}
	}
	return f, nil
}

// Alone agrees with no other node.
func Alone(node string, _ json.RawMessage) ([]string, error) { return []string{node}, nil }
