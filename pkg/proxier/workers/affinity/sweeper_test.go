package affinity

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

var podA, podB = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")

func spec(members ...netip.Addr) *ruleset.Records {
	return &ruleset.Records{Set: &rule.Set{Name: "clients.x"}, Members: members, Timeout: time.Hour}
}

func TestRevise(t *testing.T) {
	const m = time.Minute
	for name, c := range map[string]struct{ have, want []rule.Record }{
		"right":     {[]rule.Record{{Endpoint: podA, Timeout: 60 * m, Left: m}}, nil},
		"left":      {[]rule.Record{{Endpoint: podB, Timeout: 60 * m, Left: m}}, []rule.Record{{Endpoint: podB, Timeout: 60 * m}}},
		"longer":    {[]rule.Record{{Endpoint: podA, Timeout: 10 * m, Left: m}}, []rule.Record{{Endpoint: podA, Timeout: 60 * m, Left: 51 * m}}},
		"renewed":   {[]rule.Record{{Endpoint: podA, Timeout: 10 * m, Left: 59 * m}}, []rule.Record{{Endpoint: podA, Timeout: 60 * m, Left: 60 * m}}},
		"shorter":   {[]rule.Record{{Endpoint: podA, Timeout: 90 * m, Left: 80 * m}}, []rule.Record{{Endpoint: podA, Timeout: 60 * m, Left: 60 * m}}},
		"permanent": {[]rule.Record{{Endpoint: podA}}, []rule.Record{{Endpoint: podA, Timeout: 60 * m, Left: 60 * m}}},
	} {
		if got := revise(c.have, spec(podA)); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

// scriptedKernel gives one answer for each dump, and after those an empty map.
type scriptedKernel struct {
	sync.Mutex
	answers          []func() ([]rule.Record, error)
	dumps, rewritten int
}

func (k *scriptedKernel) Records(model.Family, *rule.Set) ([]rule.Record, error) {
	k.Lock()
	defer k.Unlock()
	if k.dumps++; k.dumps > len(k.answers) {
		return nil, nil
	}
	return k.answers[k.dumps-1]()
}

func (k *scriptedKernel) RewriteRecords(_ model.Family, _ *rule.Set, records []rule.Record) error {
	k.Lock()
	defer k.Unlock()
	k.rewritten += len(records)
	return nil
}

func TestSweepsUntilCleanAndThenRests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k, rescans := new(scriptedKernel), make(chan struct{}, 10)
		s := NewSweeper(k, func(model.Family, model.Protocol) { rescans <- struct{}{} })
		first := &ruleset.Program{Records: []*ruleset.Records{spec(podA)}}
		onB := []rule.Record{{Endpoint: podB, Timeout: time.Hour, Left: time.Hour}}
		k.answers = []func() ([]rule.Record, error){
			func() ([]rule.Record, error) { return nil, errors.New("injected") },
			func() ([]rule.Record, error) { return nil, nil },
			func() ([]rule.Record, error) { return onB, nil }, // a straggler
			func() ([]rule.Record, error) { // B joins during the dump, and has a client at once
				s.update(ruleset.Change{Old: first, New: &ruleset.Program{Records: []*ruleset.Records{spec(podA, podB)}}})
				return onB, nil
			},
		}
		s.update(ruleset.Change{New: first})
		go s.Run(t.Context())
		time.Sleep(time.Hour)
		k.Lock()
		defer k.Unlock()
		if k.dumps != 5 || k.rewritten != 1 || len(rescans) != 1 {
			t.Errorf("%d dumps, %d records rewritten and %d rescans; want 5, 1 and 1", k.dumps, k.rewritten, len(rescans))
		}
	})
}
