// Package instance keeps to one nftproxy in each network namespace, and lets
// commands find it.
//
// Pods share neither /run nor process IDs, so everything here belongs to the
// network namespace. Nothing needs a writable file system, and nothing that a
// process without privileges can do will block the daemon or pass for it.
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
	// lockGroup is the NFLOG group whose listener is the daemon. The kernel
	// gives a group to one socket in a namespace, only with CAP_NET_ADMIN, and
	// frees it when that process dies. Unlike an owned table, it does not show in
	// a saved ruleset. No rule logs to it.
	lockGroup = 28272
	// claimGroup is held in the same way by a process that asks for the lock.
	claimGroup = 28271

	pollPeriod = 25 * time.Millisecond
)

// ErrLocked means that another process holds the lock.
var ErrLocked = errors.New("another nftproxy is running in this network namespace")

// Lock is the right to write this network namespace's Service rules. The zero value
// is not held. It lasts until Release or the end of the process, and must be kept referenced.
type Lock struct {
	socket  *netfilter.Socket
	isClaim bool
}

// Claim returns the lock that a process holds while it asks the daemon to hand over. That proves CAP_NET_ADMIN,
// which being root does not: any pod on the host's network could otherwise have the daemon stop.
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
	// A taken group and a missing capability both give EPERM, so first send
	// something that only the latter can fail.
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
		// Another daemon is still noticed by its servers, as kube-proxy is.
		klog.Warning("The kernel has no nfnetlink_log, so two nftproxies that start together would miss each other")
		return nil
	}
	return fmt.Errorf("take the instance lock: %w", err)
}
