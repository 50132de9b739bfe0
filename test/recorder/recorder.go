// Package recorder is a config.Handler for tests.
package recorder

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// State is what a handler has been told.
type State struct {
	Services map[model.Name]*model.Service
	Slices   map[model.Name]*model.EndpointSlice
	Node     *model.Node
	Ranges   []netip.Prefix
}

// Recorder keeps the state, and a line for each call. Calls in a batch end in " (batch)".
type Recorder struct {
	batch sync.Mutex // held throughout a batch

	mu      sync.Mutex
	inBatch bool
	state   State
	ranges  map[string][]netip.Prefix
	calls   []string
}

// New returns an empty Recorder.
func New() *Recorder {
	return &Recorder{
		ranges: map[string][]netip.Prefix{},
		state:  State{Services: map[model.Name]*model.Service{}, Slices: map[model.Name]*model.EndpointSlice{}},
	}
}

// State returns a copy of the state.
func (r *Recorder) State() State {
	r.mu.Lock()
	defer r.mu.Unlock()
	return State{maps.Clone(r.state.Services), maps.Clone(r.state.Slices), r.state.Node, r.state.Ranges}
}

// Take returns the calls since the last Take or Want, sorted.
func (r *Recorder) Take() []string { return r.take(0) }

// take returns nothing until there are at least n calls.
func (r *Recorder) take(n int) (calls []string) {
	r.batch.Lock()
	defer r.batch.Unlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.calls) >= n {
		calls, r.calls = r.calls, nil
	}
	slices.Sort(calls)
	return calls
}

// Want waits for as many calls as it is given, and fails unless they are those, in any order.
func (r *Recorder) Want(t testing.TB, want ...string) {
	t.Helper()
	var got []string
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Millisecond) {
		got = r.take(len(want))
		if len(got) >= len(want) {
			break
		}
		if time.Now().After(deadline) {
			got = r.Take()
			break
		}
	}
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Fatalf("the handler was told\n%q, want\n%q", got, want)
	}
}

// Batch implements config.Handler.
func (r *Recorder) Batch(deliver func()) {
	r.batch.Lock()
	defer r.batch.Unlock()
	r.setInBatch(true)
	defer r.setInBatch(false)
	deliver()
}

func (r *Recorder) setInBatch(in bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.inBatch = in
}

func (r *Recorder) change(call string, apply func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	apply()
	if r.inBatch {
		call += " (batch)"
	}
	r.calls = append(r.calls, call)
}

// The methods of config.Handler follow.

func (r *Recorder) OnServiceUpdate(s *model.Service) {
	r.change("service "+s.Name.String(), func() { r.state.Services[s.Name] = s })
}

func (r *Recorder) OnServiceDelete(name model.Name) {
	r.change("no service "+name.String(), func() { delete(r.state.Services, name) })
}

func (r *Recorder) OnEndpointSliceUpdate(s *model.EndpointSlice) {
	r.change("slice "+s.Name.String(), func() { r.state.Slices[s.Name] = s })
}

func (r *Recorder) OnEndpointSliceDelete(name model.Name) {
	r.change("no slice "+name.String(), func() { delete(r.state.Slices, name) })
}

func (r *Recorder) OnNodeUpdate(n *model.Node) {
	call := "no node"
	if n != nil {
		call = "node " + n.Name
	}
	r.change(call, func() { r.state.Node = n })
}

func (r *Recorder) OnServiceCIDRUpdate(name string, ranges []netip.Prefix) {
	r.change(fmt.Sprint("ranges ", name, " ", ranges), func() {
		r.ranges[name] = ranges
		r.state.Ranges = model.SortedPrefixes(slices.Collect(maps.Values(r.ranges))...)
	})
}

func (r *Recorder) OnSynced(resource model.Resource) {
	r.batch.Lock()
	defer r.batch.Unlock()
	r.change("synced "+string(resource), func() {})
}
