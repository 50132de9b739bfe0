package instance

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// socketPrefix starts the query socket's abstract name. Any user could take a fixed name first, so the rest of it
// is random. A client tries each socket with this prefix, and checks the user of the process that listens.
const socketPrefix = "@nftproxy/query/"

// Errors of [Dial].
var (
	ErrNoDaemon  = errors.New("no nftproxy daemon of root or of this user is running in this network namespace")
	ErrForbidden = errors.New("the nftproxy daemon runs as root, and only root may query it")
)

func trusted(uid int) bool { return uid == 0 || uid == os.Geteuid() }

// Listen opens the query socket. It admits only root and this process's user,
// and hangs up on others. Only the holder of the [Lock] should call it.
func Listen() (net.Listener, error) {
	l, err := net.Listen("unix", socketPrefix+rand.Text())
	if err != nil {
		return nil, fmt.Errorf("open the query socket: %w", err)
	}
	return guardedListener{l}, nil
}

type guardedListener struct{ net.Listener }

func (l guardedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if uid, err := peerUID(conn); err == nil && trusted(uid) {
			return conn, nil
		}
		conn.Close()
	}
}

// Dial connects to the daemon of this network namespace. It uses only a socket of the caller's own user, since any user
// can open one with such a name. If it finds only root's, the error is [ErrForbidden].
func Dial(ctx context.Context) (net.Conn, error) {
	names, err := socketNames(socketPrefix)
	if err != nil {
		return nil, fmt.Errorf("look for the query socket: %w", err)
	}
	failure := ErrNoDaemon
	for _, name := range names {
		// This cannot hang: a full queue fails at once.
		conn, err := new(net.Dialer).DialContext(ctx, "unix", name)
		if err != nil {
			continue
		}
		switch uid, err := peerUID(conn); {
		case err != nil:
		case uid == os.Geteuid():
			return conn, nil
		case uid == 0:
			failure = ErrForbidden
		}
		conn.Close()
	}
	return nil, cmp.Or(ctx.Err(), failure)
}

// socketNames lists the listening sockets that have a prefix.
func socketNames(prefix string) (names []string, err error) {
	const flagsField, nameField, listening = 3, 7, "00010000"
	err = scanSockets("unix", func(fields []string) bool {
		listens := len(fields) > nameField && fields[flagsField] == listening
		if listens && strings.HasPrefix(fields[nameField], prefix) {
			names = append(names, fields[nameField])
		}
		return true
	})
	return names, err
}

// peerUID returns the user that the other end had when it connected or listened.
func peerUID(conn net.Conn) (int, error) {
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var (
		peer   *unix.Ucred
		getErr error
	)
	err = raw.Control(func(fd uintptr) {
		peer, getErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if err := cmp.Or(err, getErr); err != nil {
		return 0, err
	}
	return int(peer.Uid), nil
}
