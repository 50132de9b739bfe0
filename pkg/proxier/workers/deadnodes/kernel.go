package deadnodes

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// retry is a SYN or a DNS query that was sent to an endpoint again.
type retry struct {
	endpoint netip.Addr
	isTCP    bool
}

// listen passes on what the rules report, until ctx ends.
func listen(ctx context.Context, report func(retry)) error {
	var socket netfilter.Socket
	defer socket.Close()
	if err := socket.BindLog(ruleset.RetryLogGroup, ruleset.RetrySnapLen); err != nil {
		return fmt.Errorf("listen to NFLOG group %d, which needs the module nfnetlink_log and no other listener: %w",
			ruleset.RetryLogGroup, err)
	}
	lost := func() {} // a client that still waits is reported again
	return socket.Listen(ctx, func(m netfilter.Message) {
		if r, ok := parseRetry(m.LoggedPacket()); ok {
			report(r)
		}
	}, lost)
}

// parseRetry reads a packet's IP header.
func parseRetry(packet []byte) (retry, bool) {
	const protocol4, destination4, protocol6, destination6 = 9, 16, 6, 24
	switch {
	case len(packet) >= destination4+4 && packet[0]>>4 == 4:
		return retry{netip.AddrFrom4([4]byte(packet[destination4:])), packet[protocol4] == unix.IPPROTO_TCP}, true
	case len(packet) >= destination6+16 && packet[0]>>4 == 6:
		return retry{netip.AddrFrom16([16]byte(packet[destination6:])), packet[protocol6] == unix.IPPROTO_TCP}, true
	}
	return retry{}, false
}

// answeredWithin reports whether an endpoint has lately replied to a new connection.
func (w *Worker) answeredWithin(endpoint netip.Addr, d time.Duration) (bool, error) {
	left, err := w.reader.TimeLeft(w.Table(), ruleset.Answered, endpoint)
	return left > 0 && ruleset.AnsweredTimeout-left <= d, err
}
