//go:build soak || e2e

package soak

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// lag is how long nftproxy may act on a silence that has ended.
const lag = 1500 * time.Millisecond

// entry is a line of nftproxy's log about a node.
type entry struct {
	at         time.Time
	node, text string
}

var nodeLine = regexp.MustCompile(`(?m)^I(\d{4} \S+) .*\] (.* node="([^"]+)".*)`)

func (a *arena) readLog() (entries []entry) {
	for _, m := range nodeLine.FindAllStringSubmatch(a.sides[0].log+a.sides[0].Proxy.Log(), -1) {
		at, err := time.ParseInLocation("2006 0102 15:04:05.000000", fmt.Sprint(time.Now().Year(), " ", m[1]), time.Local)
		lab.Must(a, err)
		entries = append(entries, entry{at, m[3], m[2]})
	}
	return entries
}

// story tells what befell some members shortly before and between two times, and what nftproxy made of it.
func (a *arena) story(log []entry, from, to time.Time, members ...string) string {
	from, to = from.Add(-15*time.Second), to.Add(time.Second)
	lines := []string{a.chronicle.story(from, to, members...)}
	for _, e := range log {
		if slices.Contains(members, e.node) && e.at.After(from) && e.at.Before(to) {
			lines = append(lines, e.at.Format(clock)+" "+e.text)
		}
	}
	return strings.Join(lines, "\n  ")
}

// heldUp reports whether this process stalled for most of the check that ended at some time.
// It is the pods' server and what delays packets, so a troubled member then really was silent.
func (a *arena) heldUp(member string, at time.Time) bool {
	const check, enough = 2 * time.Second, 800 * time.Millisecond
	var stalled time.Duration
	for _, s := range a.chronicle.during(everybody, at.Add(-check), at) {
		if s.trouble == stall {
			stalled += s.to.Sub(s.from)
		}
	}
	return stalled > enough && len(a.chronicle.during(member, at.Add(-check), at)) > 0
}

// reaction is how long after a change nftproxy logged that it had noticed.
type reaction struct {
	entry
	took time.Duration
}

// judgeVerdicts compares nftproxy's log with what really happened.
func (a *arena) judgeVerdicts(log []entry) {
	var aside, back []reaction
	causes, seeming := map[string]spell{}, map[string]int{}
	for _, e := range log {
		if cause, found := causes[e.node]; found && strings.Contains(e.text, "A node is back") {
			back = append(back, reaction{e, e.at.Sub(cause.to)})
		}
		if !strings.Contains(e.text, "Setting aside") {
			continue
		}
		delete(causes, e.node)
		switch recent := a.chronicle.with(silent|seemsSilent, e.node, e.at.Add(-lag), e.at); {
		case len(recent) > 0 && recent[0].is(silent):
			causes[e.node] = recent[0]
			aside = append(aside, reaction{e, e.at.Sub(recent[0].from)})
		case len(recent) > 0:
			seeming[recent[0].name]++
		case a.heldUp(e.node, e.at):
			a.Logf("the test itself stalled, and so silenced %s:%s", e.node, a.story(log, e.at, e.at, e.node))
		default:
			a.Errorf("%s was answering, and was set aside at %s:%s", e.node, e.at.Format(clock), a.story(log, e.at, e.at, e.node))
		}
	}
	if len(aside) == 0 || len(back) == 0 {
		a.Fatal("no node was set aside and taken back, so the run shows nothing")
	}
	a.Logf("live nodes that were taken for paused ones: %v", seeming)
	a.logReactions(log, "set aside", aside)
	a.logReactions(log, "taken back", back)
}

func (a *arena) logReactions(log []entry, what string, all []reaction) {
	slices.SortFunc(all, func(a, b reaction) int { return cmp.Compare(a.took, b.took) })
	slowest := all[len(all)-1]
	a.Logf("%d silent nodes were %s, after a median of %v and at most %v. The slowest:%s", len(all), what,
		all[len(all)/2].took.Round(time.Millisecond), slowest.took.Round(time.Millisecond),
		a.story(log, slowest.at.Add(-slowest.took), slowest.at, slowest.node))
}

func (a *arena) judgeLosses(log []entry) {
	ours, theirs := a.sides[0].counts, a.sides[1].counts
	byName := func(a, b kind) int { return cmp.Or(cmp.Compare(a.client, b.client), cmp.Compare(a.trouble, b.trouble)) }
	for _, k := range slices.SortedFunc(maps.Keys(ours), byName) {
		we, they := ours[k], theirs[k]
		allowed := float64(they.lost)
		if k.chancy {
			allowed += 4 * math.Sqrt(float64(we.lost+they.lost)) // standard deviations
		}
		a.Logf("%-18s %-26s nftproxy lost %5d of %6d, kube-proxy %5d of %6d", k.client, k.trouble, we.lost, we.made, they.lost, they.made)
		if float64(we.lost) > allowed {
			a.Errorf("nftproxy lost too many, such as:%s", a.tell(log, we.examples))
		} else if !k.chancy && they.lost > 0 {
			a.Logf("no trouble explains what kube-proxy lost:%s", a.tell(nil, they.examples))
		}
	}
}

func (a *arena) tell(log []entry, examples []example) string {
	var text strings.Builder
	for _, e := range examples {
		fmt.Fprintf(&text, "\n%s to %s, with %v: %v%s",
			e.began.Format(clock), e.ended.Format(clock), e.members, e.outcome, a.story(log, e.began, e.ended, e.members...))
	}
	return text.String()
}
