package instance

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const (
	// controlPrefix starts the abstract name of a control socket, which is for upgrades and exec probes. Every
	// daemon process has one, even while it waits for the lock.
	controlPrefix = "@nftproxy/control/"
	maxMessage    = 64 << 10
)

// Control is a process's control socket. Like the query socket, it admits only root and this process's user.
type Control struct{ listener net.Listener }

// ListenControl opens one.
func ListenControl() (*Control, error) {
	l, err := net.Listen("unixpacket", controlPrefix+rand.Text())
	if err != nil {
		return nil, fmt.Errorf("open the control socket: %w", err)
	}
	return &Control{guardedListener{l}}, nil
}

// Serve hands each connection to a goroutine of its own, until ctx ends.
func (c *Control) Serve(ctx context.Context, handle func(net.Conn)) {
	defer context.AfterFunc(ctx, func() { c.listener.Close() })()
	for {
		conn, err := c.listener.Accept()
		if err == nil {
			go handle(conn)
		} else if runner.Sleep(ctx, pollPeriod) != nil { // descriptors may have run out
			return
		}
	}
}

// DialOthers connects to the control socket of every other process of this user. c may be nil.
func (c *Control) DialOthers(ctx context.Context) (conns []net.Conn, err error) {
	names, err := socketNames(controlPrefix)
	for _, name := range names {
		if c != nil && name == c.listener.Addr().String() {
			continue
		}
		conn, err := new(net.Dialer).DialContext(ctx, "unixpacket", name)
		if err != nil {
			continue
		}
		if uid, err := peerUID(conn); err == nil && uid == os.Geteuid() {
			conns = append(conns, conn)
		} else {
			conn.Close()
		}
	}
	return conns, err
}

// Send writes a message to a control connection, with a file unless that is nil.
func Send[M any](conn net.Conn, message M, file *os.File) error {
	text, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if file == nil {
		_, err = conn.Write(text)
		return err
	}
	// file.Fd is avoided because it can put the socket in blocking mode, for every process that shares it.
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) {
		_, _, err = conn.(*net.UnixConn).WriteMsgUnix(text, unix.UnixRights(int(fd)), nil)
	})
	return errors.Join(controlErr, err)
}

// Receive reads what [Send] wrote. It fails with [io.EOF] once the other end has gone.
func Receive[M any](conn net.Conn) (message M, file *os.File, err error) {
	text, control := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(4))
	n, controlSize, _, _, err := conn.(*net.UnixConn).ReadMsgUnix(text, control)
	if err != nil || n == 0 {
		return message, nil, errors.Join(io.EOF, err)
	}
	headers, _ := unix.ParseSocketControlMessage(control[:controlSize]) // the kernel made them
	for _, header := range headers {
		if fds, _ := unix.ParseUnixRights(&header); len(fds) == 1 {
			file = os.NewFile(uintptr(fds[0]), "received")
		}
	}
	return message, file, json.Unmarshal(text[:n], &message)
}
