package trace

import (
	"testing"
	"time"
)

func TestWhatRepeatsMean(t *testing.T) {
	const base = 1<<32 - 50 // so that the sequence numbers wrap
	type sent struct{ offset, size, millisecond int }
	for name, c := range map[string]struct {
		segments []sent
		acked    int
		want     progress
	}{
		"no repeat":                  {[]sent{{0, 100, 0}, {100, 200, 0}}, 300, progress{largest: 200}},
		"a tail loss probe":          {[]sent{{0, 100, 0}, {100, 200, 0}, {100, 200, 4}}, 300, progress{largest: 200}},
		"a fast retransmit":          {[]sent{{0, 100, 0}, {100, 200, 0}, {0, 100, 4}}, 300, progress{repeated: true, largest: 200}},
		"a timeout":                  {[]sent{{0, 100, 0}, {0, 100, 200}}, 100, progress{repeated: true, largest: 100}},
		"the MTU is learnt":          {[]sent{{0, 1448, 0}, {0, 1248, 1}, {1248, 200, 1}}, 1448, progress{largest: 1248}},
		"a black hole":               {[]sent{{0, 1448, 0}, {0, 1448, 200}, {0, 1448, 600}}, 0, progress{repeated: true, stuck: 1448}},
		"keep-alives have no answer": {[]sent{{0, 1, 0}, {0, 1, 1000}, {0, 1, 2000}}, 0, progress{}},
	} {
		all, start := streams{}, time.Now()
		for _, s := range c.segments {
			h := header{tag: tag{sequence: base + uint32(s.offset)}, size: s.size}
			all.add(h, start.Add(time.Duration(s.millisecond)*time.Millisecond))
		}
		if got := all[ends{}].progress(&stream{acked: base + uint32(c.acked)}); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}
