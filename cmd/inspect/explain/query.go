package explain

import (
	"fmt"
	"net/netip"

	"github.com/nftproxy/nftproxy/cmd/inspect/target"
)

// Query is a question as the user put it.
type Query struct {
	Target string
	// From is the client, or the zero Addr for every kind of client.
	From netip.Addr
	// Traffic asks a daemon for [Report.AddTraffic] too.
	Traffic bool
}

// Check returns an error unless q can be asked.
func (q Query) Check() error {
	_, err := q.parse()
	return err
}

func (q Query) parse() (target.Target, error) {
	t, err := target.Parse(q.Target)
	if err == nil && t.Addr.IsValid() && q.From.IsValid() && t.Addr.Is4() != q.From.Is4() {
		return t, fmt.Errorf("%s cannot connect to %s: they are of different IP families", q.From, t.Addr)
	}
	return t, err
}
