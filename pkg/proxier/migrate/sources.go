package migrate

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// ownSources lists the addresses that one of the node's sockets has at both ends. The kernel gives a
// connection to an address on kube-ipvs0 that address as its source, so unbinding it would cut the connection.
func ownSources() (map[netip.Addr]bool, error) {
	proc, err := procfs.NewFS("/proc/thread-self")
	if err != nil {
		return nil, fmt.Errorf("list the node's sockets: %w", err)
	}
	tcp4, tcp4Err := proc.NetTCP()  //nolint:staticcheck // sock_diag, which it advises, needs modules that a node may lack
	tcp6, tcp6Err := proc.NetTCP6() //nolint:staticcheck // the same
	udp4, udp4Err := proc.NetUDP()
	udp6, udp6Err := proc.NetUDP6()
	for _, err := range []error{tcp4Err, tcp6Err, udp4Err, udp6Err} {
		if err != nil && !errors.Is(err, fs.ErrNotExist) { // the host may lack IPv6
			return nil, fmt.Errorf("list the node's sockets: %w", err)
		}
	}
	sources := map[netip.Addr]bool{}
	for _, table := range []procfs.NetTCP{tcp4, tcp6, procfs.NetTCP(udp4), procfs.NetTCP(udp6)} {
		for _, socket := range table {
			if socket.St != netlink.TCP_TIME_WAIT && socket.LocalAddr.Equal(socket.RemAddr) {
				sources[model.AddrOf(socket.LocalAddr)] = true
			}
		}
	}
	return sources, nil
}
