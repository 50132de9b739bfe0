package deadnodes

import (
	"context"
	"sync"
	"sync/atomic"
)

// search is all the looks for one node's life, which may overlap. The first
// to find a sign of it ends the search's context, and so the others.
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

// note takes the result of a look.
func (s *search) note(e evidence) {
	if e.showsLife() {
		s.life.CompareAndSwap(nil, &e)
		s.cancel()
	}
}

// start looks in the background, where only a sign of life matters.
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
