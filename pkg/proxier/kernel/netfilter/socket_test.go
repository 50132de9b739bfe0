package netfilter

import (
	"errors"
	"net"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestAClosedSocketStaysClosed(t *testing.T) {
	var used, unused Socket
	_, err := used.GenID()
	lab.Must(t, err)
	for _, s := range []*Socket{&used, &unused} {
		s.Close()
		if _, err := s.GenID(); !errors.Is(err, net.ErrClosed) {
			t.Errorf("got %v, want %v", err, net.ErrClosed)
		}
	}
}
