// Command bench measures nftproxy beside kube-proxy, against the
// same API server and objects. It judges them from outside, by real connections
// and process accounting. docs/performance-details.md describes the method.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// settings are the command's flags.
type settings struct {
	shapes []shape
	peers  []peer
	out    string
	short  bool
	only   string

	limit, repeatFor, roundsFor, calm time.Duration
}

func main() {
	s, err := parseFlags()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(2)
	}
	lab.Main(s.run)
}

func parseFlags() (*settings, error) {
	s := new(settings)
	sizes := flag.String("sizes", "4500x2",
		fmt.Sprintf("clusters: SERVICESxENDPOINTS[+TRAIT[=N]]... with traits from %v, or shapes; none only redraws", traits))
	peers := flag.String("peers", "floor,nftproxy,nftables,nftproxy-iptables,iptables",
		"what to measure; nftables and iptables are the modes of kube-proxy "+kubeProxyVersion+", and nftproxy is in nftables mode")
	flag.StringVar(&s.out, "out", "dist/performance", "update this path's .json, .md, -details.md and .svg, keeping other results")
	flag.BoolVar(&s.short, "short", false, "leave out the data path, the kernel's memory, idling and, but for +flows, churn")
	flag.DurationVar(&s.limit, "limit", 5*time.Minute, "give up on a proxy that takes longer over a start or a change")
	flag.DurationVar(&s.repeatFor, "repeat-for", 10*time.Second, "stop repeating a measurement after this long")
	flag.DurationVar(&s.calm, "calm", 30*time.Second, "how long to wait for an idle machine before a measurement")
	flag.DurationVar(&s.roundsFor, "rounds-for", 2*time.Minute, "stop the data path's rounds after this long, even if identical setups disagree")
	flag.StringVar(&s.only, "only", "", "measure only the data path (path), or all but that (daemon)")
	flag.Parse()
	if !slices.Contains([]string{"", "path", "daemon"}, s.only) {
		return nil, fmt.Errorf("-only is %q, not path or daemon", s.only)
	}
	if flag.NArg() > 0 {
		return nil, fmt.Errorf("unexpected argument %q; separate sizes and peers with commas", flag.Arg(0))
	}
	var shapesErr, peersErr error
	s.shapes, shapesErr = parseList(strings.ReplaceAll(*sizes, "shapes", strings.Join(catalogued(), ",")), parseShape)
	s.peers, peersErr = parseList(*peers, parsePeer)
	return s, errors.Join(shapesErr, peersErr)
}

func parseList[T any](text string, parse func(string) (T, error)) (list []T, err error) {
	for _, word := range strings.Fields(strings.ReplaceAll(text, ",", " ")) {
		item, err := parse(word)
		if err != nil {
			return nil, err
		}
		list = append(list, item)
	}
	return list, nil
}

func (s *settings) run(t lab.TB) {
	all, err := loadResults(s.out)
	lab.Must(t, err)
	if len(s.shapes) > 0 {
		lab.Must(t, all.claim(describeMachine(t)))
	}
	for _, shape := range s.shapes {
		within(t, func(t lab.TB) { s.measure(t, shape, all) })
	}
	lab.Must(t, all.save(s.out))
	fmt.Printf("%s\nWrote %[2]s.json, %[2]s.md, %[2]s-details.md and %[2]s.svg\n", all.summary()+all.details()+all.verdicts(), s.out)
}

// measure runs every peer against one cluster, and saves after each.
func (s *settings) measure(t lab.TB, shape shape, all *results) {
	t.Logf("%s: starting an API server", shape.name)
	w, api := newWorkload(shape), cluster.New(t)
	api.Seed(w.objects()...)
	api.StartAPIServer()
	api.Apply(otherNodes()...)

	if s.only == "path" || s.only == "" && !s.short {
		t.Logf("%s: the data path", shape.name)
		within(t, func(t lab.TB) { all.Paths[shape.name] = s.measurePaths(t, api.For(t), w) })
		lab.Must(t, all.save(s.out))
	}
	if s.only == "path" {
		return
	}
	for _, p := range s.peers {
		t.Logf("%s: %s", shape.name, p.name)
		r := &result{Short: s.short, Samples: map[figure][]float64{}}
		within(t, func(t lab.TB) {
			tr := &trial{settings: s, t: t, api: api.For(t), load: w, peer: p, result: r}
			tr.run()
		})
		all.put(shape.name, p.name, r)
		lab.Must(t, all.save(s.out))
	}
}

// within runs f with clean-ups of its own.
func within(t lab.TB, f func(lab.TB)) {
	if !lab.Run(f) {
		t.Fatalf("stopped")
	}
}
