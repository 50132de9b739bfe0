// Package instance ensures that only one nftproxy writes rules in a network namespace, and lets commands find it.
//
// Two pods on the host's network share neither /run nor process IDs, so lock files and PID files would not work.
// Everything here belongs to the network namespace instead: the lock is an NFLOG group, and the sockets have
// abstract names. None of it needs a writable file system. A process without privileges can neither block the
// daemon nor pose as it.
package instance

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
)

const (
	// lockGroup is the NFLOG group that serves as the lock. No rule logs to it. The kernel lets one socket in a
	// network namespace bind a group, requires CAP_NET_ADMIN for that, and frees the group when the process dies.
	// An nftables table with the owner flag would do the same, but would show in a saved ruleset. See
	// nfulnl_recv_config in
	// https://github.com/torvalds/linux/blob/02b5a6031ba7a8cbfde5d65ff9e13ecdbc4a92ca/net/netfilter/nfnetlink_log.c
	lockGroup = 28272
	// claimGroup is a second such lock: see [Claim].
	claimGroup = 28271

	pollPeriod = 25 * time.Millisecond
)

// ErrLocked means that another process holds the lock.
var ErrLocked = errors.New("another nftproxy is running in this network namespace")

// Lock is the right to write this network namespace's Service rules. The zero value is not held. It lasts until
// Release or the end of the process. The holder must keep a reference to it, or the garbage collector closes its
// socket.
type Lock struct {
	socket  *netfilter.Socket
	isClaim bool
}

// Claim returns the lock that a new process holds while it asks the daemon to hand over. Holding it proves that
// the process has CAP_NET_ADMIN. Being root is not proof enough, or any root pod on the host's network could make
// the daemon stop.
func Claim() *Lock { return &Lock{isClaim: true} }

// Claimed reports whether some process holds the [Claim].
func Claimed() bool {
	claim := Claim()
	defer claim.Release()
	return errors.Is(claim.TryAcquire(), ErrLocked)
}

// Release gives up the lock, if it is held. It can be taken again.
func (l *Lock) Release() {
	if l.socket != nil {
		l.socket.Close()
		l.socket = nil
	}
}

// Acquire takes the lock. If another process holds it, Acquire calls onWait
// again and again, until it is free or ctx ends.
func (l *Lock) Acquire(ctx context.Context, onWait func()) error {
	return wait.PollUntilContextCancel(ctx, pollPeriod, true, func(context.Context) (bool, error) {
		err := l.TryAcquire()
		if errors.Is(err, ErrLocked) {
			onWait()
			return false, nil
		}
		return true, err
	})
}

// TryAcquire is [Lock.Acquire], but returns [ErrLocked] instead of waiting.
func (l *Lock) TryAcquire() error {
	if l.socket == nil {
		l.socket = new(netfilter.Socket)
	}
	// The kernel answers EPERM both if the group is taken and if we lack CAP_NET_ADMIN. To tell the two apart,
	// first send an empty request, which fails only for the second reason.
	err := l.socket.Do(netfilter.Header{Type: unix.NLMSG_NOOP, Flags: unix.NLM_F_ACK}, nil, nil)
	if err != nil {
		return fmt.Errorf("take the instance lock (needs CAP_NET_ADMIN): %w", err)
	}
	group := uint16(lockGroup)
	if l.isClaim {
		group = claimGroup
	}
	err = l.socket.BindLog(group, 0)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.EPERM):
		return ErrLocked
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP):
		// Run without the lock. A daemon that is already serving is still found by its health and metrics ports,
		// as kube-proxy is.
		klog.Warning("The kernel has no nfnetlink_log, so two nftproxies that start together would miss each other")
		return nil
	}
	return fmt.Errorf("take the instance lock: %w", err)
}
