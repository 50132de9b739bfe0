package deadnodes

import (
	"context"
	"sync"
	"sync/atomic"
)

// search ties together all the probing of one node, from the start of its check to the end of any outage. Several
// goroutines look for a sign of life at once. The first to find one cancels the search's context, which stops the others.
type search struct {
	cancel  context.CancelFunc
	looking sync.WaitGroup
	life    atomic.Pointer[evidence]
}

func newSearch(ctx context.Context) (context.Context, *search) {
	s := new(search)
	ctx, s.cancel = context.WithCancel(ctx)
	return ctx, s
}

// note ends the search if the evidence shows life.
func (s *search) note(e evidence) {
	if e.showsLife() {
		s.life.CompareAndSwap(nil, &e)
		s.cancel()
	}
}

// start runs a look in a goroutine of its own. Its error is ignored, since only a sign of life matters.
func (s *search) start(look func() (evidence, error)) {
	s.looking.Go(func() {
		e, _ := look()
		s.note(e)
	})
}

// lifeOr returns the sign of life that was found, if any, and otherwise e.
func (s *search) lifeOr(e evidence) evidence {
	if life := s.life.Load(); life != nil {
		return *life
	}
	return e
}

func (s *search) close() {
	s.cancel()
	s.looking.Wait()
}
