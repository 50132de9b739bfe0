package instance

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strconv"
	"time"
)

// Listener is a listening TCP socket in this network namespace.
type Listener struct {
	Addr  netip.AddrPort
	UID   int
	Inode uint64
}

// Listeners lists the listening TCP sockets, without touching any.
func Listeners() (found []Listener, err error) {
	const localField, stateField, uidField, inodeField, listening = 1, 3, 7, 9, "0A"
	for _, table := range []string{"tcp", "tcp6"} {
		err := scanSockets(table, func(fields []string) bool {
			// Listeners come first, and a busy node has very many of the rest.
			if len(fields) <= inodeField || fields[stateField] != listening {
				return false
			}
			addr, ok := parseSocketAddress(fields[localField])
			uid, uidErr := strconv.Atoi(fields[uidField])
			inode, inodeErr := strconv.ParseUint(fields[inodeField], 10, 64)
			if ok && cmp.Or(uidErr, inodeErr) == nil {
				found = append(found, Listener{addr, uid, inode})
			}
			return true
		})
		if err != nil && !errors.Is(err, fs.ErrNotExist) { // a kernel may lack a family
			return nil, err
		}
	}
	return found, nil
}

// OwnSockets returns the inodes of this process's sockets. They mean the same
// to a process in another pod, as a process ID would not.
func OwnSockets() (inodes []uint64, err error) {
	const folder = "/proc/self/fd/"
	descriptors, err := os.ReadDir(folder)
	for _, fd := range descriptors {
		var inode uint64
		link, _ := os.Readlink(folder + fd.Name()) // it may have been closed since
		if _, err := fmt.Sscanf(link, "socket:[%d]", &inode); err == nil {
			inodes = append(inodes, inode)
		}
	}
	return inodes, err
}

// AnswersAsProxy reports whether l is a trusted user's, and answers as a Service
// proxy's health or metrics port does. Ask it only of ports meant for those.
func (l Listener) AnswersAsProxy(ctx context.Context) bool {
	return l.answers(ctx, answersAsKubeProxy)
}

// AnswersAsServiceHealth is [Listener.AnswersAsProxy] for a healthCheckNodePort.
func (l Listener) AnswersAsServiceHealth(ctx context.Context) bool {
	return l.answers(ctx, func(conn net.Conn) bool {
		_ = conn.SetDeadline(time.Now().Add(answerTimeout)) // if this fails, so does the request
		fmt.Fprint(conn, "GET /healthz HTTP/1.0\r\nUser-Agent: nftproxy\r\n\r\n")
		response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, maxAnswer)), nil)
		if err != nil {
			return false
		}
		defer response.Body.Close()
		return response.Header.Get("X-Load-Balancing-Endpoint-Weight") != ""
	})
}

func (l Listener) answers(ctx context.Context, recognise func(net.Conn) bool) bool {
	if !trusted(l.UID) {
		return false
	}
	conn, err := dialListener(ctx, l.Addr)
	if err != nil {
		return false
	}
	defer conn.Close()
	return recognise(conn)
}
