// Command bench measures nftproxy beside kube-proxy, one at a time, against the
// same API server and objects. It judges them from outside, by real connections
// and process accounting. docs/performance.md describes the method.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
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

	limit, repeatFor, idle, calm time.Duration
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
	sizes := flag.String("sizes", "4500x2", "clusters to measure: SERVICESxENDPOINTS, the same with +hashed or +counted, or mixed; none only redraws")
	peers := flag.String("peers", "nftproxy,nftables,iptables", "proxies to measure; nftables and iptables are kube-proxy's modes, and nftables-1.37 is a later release")
	flag.StringVar(&s.out, "out", "dist/performance", "update this path's .json, .md and .svg, keeping results that are not measured again")
	flag.DurationVar(&s.limit, "limit", 5*time.Minute, "give up on a proxy that takes longer over a start or a change")
	flag.DurationVar(&s.repeatFor, "repeat-for", 10*time.Second, "stop repeating a measurement after this long")
	flag.DurationVar(&s.idle, "idle", 10*time.Second, "how long to watch an idle proxy")
	flag.DurationVar(&s.calm, "calm", 30*time.Second, "how long to wait for an idle machine before a measurement")
	if flag.Parse(); flag.NArg() > 0 {
		return nil, fmt.Errorf("unexpected argument %q; separate sizes and peers with commas", flag.Arg(0))
	}
	var shapesErr, peersErr error
	s.shapes, shapesErr = parseList(*sizes, parseShape)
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
	check(t, err)
	if len(s.shapes) > 0 {
		check(t, all.claim(describeMachine(t)))
	}
	for _, shape := range s.shapes {
		within(t, func(t lab.TB) { s.measure(t, shape, all) })
	}
	check(t, all.save(s.out))
	fmt.Printf("%s\nWrote %[2]s.json, %[2]s.md and %[2]s.svg\n", all.tables(), s.out)
}

// measure runs every peer against one cluster, and saves after each.
func (s *settings) measure(t lab.TB, shape shape, all *results) {
	t.Logf("%s: starting an API server", shape)
	w, api := newWorkload(shape), cluster.New(t)
	api.Seed(w.objects()...)
	api.StartAPIServer()

	record := func(name peerName, steps func(*trial)) {
		t.Logf("%s: %s", shape, name)
		r := &result{Samples: map[figure][]float64{}}
		within(t, func(t lab.TB) { steps(&trial{settings: s, t: t, api: api.For(t), load: w, result: r}) })
		all.put(shape, name, r)
		check(t, all.save(s.out))
	}
	record(floor, (*trial).floors)
	for _, p := range s.peers {
		record(p.name, func(tr *trial) { tr.judge(p) })
	}
}

// within runs f with clean-ups of its own.
func within(t lab.TB, f func(lab.TB)) {
	if !lab.Run(f) {
		t.Fatalf("stopped")
	}
}

func check(t lab.TB, err error) {
	if err != nil {
		t.Fatalf("%v", err)
	}
}
