package scenario

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// Explained is a [Target.Observe] that holds nftproxy explain to what the packets did.
func Explained(t *testing.T, o Observation) {
	t.Helper()
	// A stopped daemon's rules go on serving, and explain is about ports.
	if o.Proxy.Program != lab.NFTProxy || !o.Proxy.Running() || o.Protocol == lab.Ping {
		return
	}
	q := explain.Query{Target: fmt.Sprintf("%s/%s", o.To, o.Protocol), From: o.From}
	var report *explain.Report
	err := o.Proxy.Node.NS.Do(func() (err error) {
		report, err = query.Explain.Ask(t.Context(), q)
		return err
	})
	if err != nil {
		t.Fatalf("explain %s: %v", q.Target, err)
	}
	if got, want := predicted(report), o.fate(); got != want {
		t.Errorf("explain %s --from %s (%v) says %s, but the packets were %s", q.Target, q.From, o.Source, got, want)
	}
}

func forwardedTo(endpoints []netip.AddrPort, masqueraded, hairpin bool) string {
	return fmt.Sprintf("forwarded to %v (masqueraded %t, hairpin %t)", slices.SortedFunc(slices.Values(endpoints), netip.AddrPort.Compare), masqueraded, hairpin)
}

func (o Observation) fate() string {
	switch {
	case o.Result.Forwarded():
		hairpin := !o.Result.Masqueraded && slices.ContainsFunc(o.Endpoints, func(e netip.AddrPort) bool { return e.Addr() == o.From })
		return forwardedTo(o.Endpoints, o.Result.Masqueraded, hairpin)
	case o.Result.Verdict == lab.Answered:
		return string(model.Untouched)
	}
	return string(o.Result.Verdict)
}

func predicted(r *explain.Report) string {
	if r.Unserved != nil {
		return string(r.Unserved.Outcome)
	}
	s := r.Services[0]
	if s.Outcome != "" {
		return string(s.Outcome)
	}
	if len(s.Addresses) != 1 || len(s.Addresses[0].Paths) != 1 || !s.Kernel.Agrees {
		return fmt.Sprintf("%q, with %+v and kernel %+v", s.Summary, s.Addresses, s.Kernel)
	}
	path := s.Addresses[0].Paths[0]
	switch path.Outcome {
	case model.Forwarded:
		pool := s.Pools[slices.IndexFunc(s.Pools, func(p explain.Pool) bool { return p.Name == path.Pool })]
		return forwardedTo(pool.Endpoints, path.Masqueraded, path.Hairpin)
	case model.Denied: // the client cannot tell
		return string(model.Dropped)
	}
	return string(path.Outcome)
}
