package host

import (
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
)

// askNetfilter sends a request that has no arguments, and discards the answer.
// The kernel loads the subsystem's module if it has to.
func askNetfilter(request netfilter.Type) error {
	socket, err := netfilter.Open()
	if err != nil {
		return err
	}
	defer socket.Close()
	return socket.Do(netfilter.Header{Type: request, Flags: unix.NLM_F_ACK}, nil, nil)
}
