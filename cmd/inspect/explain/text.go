package explain

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// limits says how much of each list the text shows.
type limits struct{ services, addresses, pools, used, unused, lines, inline int }

var (
	short    = limits{services: 5, addresses: 16, pools: 8, used: 5, unused: 10, lines: 8, inline: 3}
	complete = limits{math.MaxInt, math.MaxInt, math.MaxInt, math.MaxInt, math.MaxInt, math.MaxInt, math.MaxInt}

	verdictStyles = map[Verdict]screen.Style{OK: screen.Good, Limited: screen.Doubt, Failing: screen.Bad, Ignored: screen.Doubt}
)

type printer struct {
	*screen.Screen
	limits
	report *Report
}

// Print writes the report for people. Long lists are cut short unless all is set.
func (r *Report) Print(out *screen.Screen, all bool) {
	p := printer{out, short, r}
	if all {
		p.limits = complete
	}
	if r.Unserved != nil {
		p.unserved(r.Unserved)
	}
	shown, more := screen.Cut(r.Services, p.services, "Services")
	for i := range shown {
		p.service(&shown[i])
	}
	p.Block(more...)
}

func (p printer) headline(verdict screen.Cell, subject string, findings ...screen.Finding) {
	subject += " on node " + p.report.Node
	if p.report.From.IsValid() {
		subject += ", from " + p.report.From.String()
	}
	rows, label := []screen.Row{{verdict, screen.Heading.Text(subject)}}, screen.Blank
	shown, more := screen.Cut(findings, p.lines, "findings", screen.Blank)
	for _, f := range shown {
		rows = append(rows, f.Rows(label)...)
		label = screen.Doubt.Text("also")
	}
	p.Block(append(rows, more...)...)
}

func (p printer) unserved(u *Unserved) {
	summary := u.Reason
	if u.Outcome != "" {
		summary = fmt.Sprintf("connections are %s: %s", u.Outcome, u.Reason)
	}
	findings := []screen.Finding{{Seen: summary}}
	if p.report.Stale != "" {
		findings = append(findings, p.report.staleness())
	}
	p.headline(screen.Bad.Text("UNKNOWN"), p.report.Target, findings...)
	var rows []screen.Row
	for _, m := range u.Nearest {
		row := screen.Plain.Row(m.Service.String())
		if m.Address != "" {
			row = append(row, screen.Plain.Text(m.Address))
		}
		rows = append(rows, row)
	}
	p.Table(rows, "NEAREST")
}

func (p printer) service(s *Service) {
	findings := s.Findings
	if len(findings) == 0 {
		findings = []screen.Finding{{Seen: s.Summary}}
	}
	p.headline(verdictStyles[s.Verdict].Text(strings.ToUpper(string(s.Verdict))), s.Name.String(), findings...)
	p.Table(p.addressRows(s), "ADDRESS", "TYPE", "FROM", "RESULT")
	p.endpoints(s)
	p.Table(connectionRows(s.Connections), "PORT", "CONNECTIONS")
	p.Block(p.remarks(s)...)
}

func (p printer) addressRows(s *Service) (rows []screen.Row) {
	sizes := map[string]int{}
	for _, pool := range s.Pools {
		sizes[pool.Name] = len(pool.Endpoints)
	}
	shown, more := screen.Cut(s.Addresses, p.addresses, "addresses")
	for _, a := range shown {
		address, kind := screen.Plain.Text(a.String()), screen.Plain.Text(a.Kind)
		for _, path := range groupPaths(a.Paths) {
			from := path.From
			if path.Within != nil {
				from += " in " + screen.List(path.Within, p.inline)
			}
			rows = append(rows, screen.Row{address, kind, screen.Plain.Text(from), result(path, sizes[path.Pool], s.Summary)})
			address, kind = screen.Blank, screen.Blank
		}
	}
	return append(rows, more...)
}

func result(path Path, endpoints int, summary string) screen.Cell {
	switch {
	case path.Outcome == model.Forwarded:
	case summary == everyConnection(path):
		return screen.Bad.Text(string(path.Outcome))
	default:
		return screen.Bad.Textf("%s: %s", path.Outcome, path.Reason)
	}
	source := "client's address kept"
	switch {
	case path.Relayed:
		source = "relayed by the daemon"
	case path.HostNetwork:
		source = "masqueraded except to this host"
	case path.Masqueraded:
		source = "masqueraded"
	case path.Hairpin:
		source = "masqueraded only to itself"
	}
	return screen.Good.Textf("forwarded to %s (%s), %s", path.Pool, model.Count(endpoints, "endpoint"), source)
}

func connectionRows(counts []model.Connections) (rows []screen.Row) {
	for _, ofPort := range screen.GroupBy(counts, func(c model.Connections) string { return c.Port }) {
		var outcomes []string
		for _, c := range ofPort {
			outcomes = append(outcomes, fmt.Sprintf("%d %s", c.Count, c.Outcome))
		}
		rows = append(rows, screen.Plain.Row(ofPort[0].Port, strings.Join(outcomes, ", ")))
	}
	return rows
}

func (p printer) remarks(s *Service) (rows []screen.Row) {
	add := func(label string, style screen.Style, lines ...string) {
		// Leave out what the headline has said already.
		lines = slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return line == s.Summary || s.found(line) })
		shown, more := screen.Cut(lines, p.lines, "of these", screen.Blank)
		for _, line := range shown {
			rows = append(rows, screen.Row{screen.Heading.Text(label), style.Text(line)})
		}
		rows = append(rows, more...)
	}
	var problems []string
	for _, problem := range s.Problems {
		problems = append(problems, problem.Message)
	}
	add("problem", screen.Doubt, problems...)
	if s.Pending {
		add("pending", screen.Doubt, "the rules above are not yet those of the latest objects; see nftproxy status")
	}
	add("note", screen.Plain, s.Notes...)
	if on := nodePortHosts(s.Addresses); len(on) > 0 {
		add("NodePorts", screen.Plain, "answer on "+screen.List(on, p.inline))
	}
	if s.Balance == model.BalanceSourceHash {
		add("balance", screen.Plain, "source-hash: the client's address chooses the endpoint")
	}
	if s.AffinitySeconds > 0 {
		add("affinity", screen.Plain, fmt.Sprintf("a client keeps its endpoint until it has been idle for %v",
			time.Duration(s.AffinitySeconds)*time.Second))
	}
	switch k := s.Kernel; {
	case k == nil:
	case k.Changing:
		add("kernel", screen.Doubt, "not checked: the Service kept changing")
	case !k.Agrees:
		add("kernel", screen.Bad, k.Differences...)
	case k.Partial:
		add("kernel", screen.Good, fmt.Sprintf("agrees in the first %d lookups; explain one address to check more", k.Lookups))
	default:
		add("kernel", screen.Good, fmt.Sprintf("agrees (%d lookups)", k.Lookups))
	}
	if s.Verdict == OK {
		add("not checked", screen.Faint, s.Unchecked...)
	}
	return rows
}

func nodePortHosts(addresses []Address) (on []netip.Addr) {
	for _, a := range addresses {
		on = append(on, a.On...)
	}
	slices.SortFunc(on, netip.Addr.Compare)
	return slices.Compact(on)
}
