// Package instance keeps to one Service proxy in each network namespace, and
// lets commands find it.
//
// Pods share neither /run nor process IDs, so everything here belongs to the
// network namespace. Nothing needs a writable file system, and nothing that a
// process without privileges can do will block the daemon or pass for it.
package instance

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
)

const (
	// lockGroup is the NFLOG group whose listener is the daemon. The kernel
	// gives a group to one socket in a namespace, only with CAP_NET_ADMIN, and
	// frees it when that process dies. Unlike an owned table, it does not show in
	// a saved ruleset. No rule logs to it.
	lockGroup = 28272

	pollPeriod = 25 * time.Millisecond
)

// Lock is the right to write this network namespace's Service rules. It lasts
// until Release or the end of the process, and must be kept referenced.
type Lock struct{ conn *netlink.Conn }

// Release gives up the lock.
func (l *Lock) Release() { l.conn.Close() }

// BusyError says which other proxy is running in this network namespace.
type BusyError struct{ Reason string }

func (e *BusyError) Error() string { return e.Reason }

var errLocked = &BusyError{"another nftproxy is running in this network namespace"}

// Acquire takes the lock. While another nftproxy or a live kube-proxy is in this
// network namespace it waits, and calls onWait each time the reason changes.
//
// kube-proxy is known by its health or metrics server, at any address, on its
// default ports or on one of ports: pass those of the configuration.
func Acquire(ctx context.Context, onWait func(reason string), ports ...uint16) (*Lock, error) {
	var last string
	return acquire(ctx, ports, func(busy *BusyError, wait func()) error {
		if busy.Reason != last {
			last = busy.Reason
			onWait(last)
		}
		wait()
		return ctx.Err()
	})
}

// TryAcquire is [Acquire], but returns a [*BusyError] instead of waiting.
func TryAcquire(ctx context.Context, ports ...uint16) (*Lock, error) {
	return acquire(ctx, ports, func(busy *BusyError, _ func()) error { return busy })
}

// onBusy decides what to do about a rival. It returns nil to try again, after
// calling wait, which returns when that is worth while.
type onBusy func(busy *BusyError, wait func()) error

func acquire(ctx context.Context, ports []uint16, busy onBusy) (*Lock, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("open a netfilter socket for the instance lock: %w", err)
	}
	l := &Lock{conn}
	// The lock comes first: without it, another nftproxy's servers would pass
	// for kube-proxy's.
	err = l.take(busy)
	if err == nil {
		err = outlastKubeProxy(ctx, ports, busy)
	}
	if err != nil {
		l.Release()
		return nil, err
	}
	return l, nil
}

func (l *Lock) take(busy onBusy) error {
	// A taken group and a missing capability both give EPERM, so first send
	// something that only the latter can fail.
	if err := l.request(netlink.Noop, nil); err != nil {
		return fmt.Errorf("take the instance lock (needs CAP_NET_ADMIN): %w", err)
	}
	for {
		switch err := l.bind(); {
		case err == nil:
			return nil
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP):
			// Another daemon is still noticed by its servers, as kube-proxy is.
			klog.Warning("The kernel has no nfnetlink_log, so two instances of nftproxy that start together would not notice each other")
			return nil
		case !errors.Is(err, unix.EPERM):
			return fmt.Errorf("take the instance lock: %w", err)
		}
		if err := busy(errLocked, func() { time.Sleep(pollPeriod) }); err != nil {
			return err
		}
	}
}

func (l *Lock) bind() error {
	const configMessage, commandAttr, bindCommand = 1, 1, 1 // linux/netfilter/nfnetlink_log.h
	attrs, err := netlink.MarshalAttributes([]netlink.Attribute{{Type: commandAttr, Data: []byte{bindCommand}}})
	if err != nil {
		return err
	}
	return l.request(unix.NFNL_SUBSYS_ULOG<<8|configMessage, attrs)
}

func (l *Lock) request(kind netlink.HeaderType, attrs []byte) error {
	header := binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, lockGroup)
	_, err := l.conn.Execute(netlink.Message{
		Header: netlink.Header{Type: kind, Flags: netlink.Request | netlink.Acknowledge},
		Data:   append(header, attrs...),
	})
	return err
}

func outlastKubeProxy(ctx context.Context, ports []uint16, busy onBusy) error {
	for {
		conn, err := findKubeProxy(ctx, ports)
		if conn == nil {
			return err
		}
		reason := fmt.Sprintf("kube-proxy is running in this network namespace (it answers at %s)", conn.RemoteAddr())
		err = busy(&BusyError{reason}, func() {
			// The connection ends with the process, so there is nothing to poll.
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			_, _ = io.Copy(io.Discard, conn)
			time.Sleep(pollPeriod) // in case it merely hung up
		})
		conn.Close()
		if err != nil {
			return err
		}
	}
}
