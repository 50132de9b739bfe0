package instance

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
)

// Listener is a listening TCP socket in this network namespace.
type Listener struct {
	Addr  netip.AddrPort
	UID   int
	Inode uint64
}

// Trusted reports whether l belongs to root or to this process's user.
func (l Listener) Trusted() bool { return trusted(l.UID) }

// Listeners lists the listening TCP sockets, without touching any.
func Listeners() (found []Listener, err error) {
	const localField, stateField, uidField, inodeField, listening = 1, 3, 7, 9, "0A"
	for _, table := range []string{"tcp", "tcp6"} {
		err := scanSockets(table, func(fields []string) bool {
			// The kernel lists listening sockets first. Stop at the first other one, since a busy node has very
			// many.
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

// OwnSockets returns the inodes of this process's sockets, for comparison with [Listener].Inode. Unlike a process
// ID, an inode means the same in every pod.
func OwnSockets() (inodes []uint64, err error) {
	self, err := procfs.Self()
	if err != nil {
		return nil, err
	}
	targets, err := self.FileDescriptorTargets()
	for _, target := range targets {
		var inode uint64
		if _, err := fmt.Sscanf(target, "socket:[%d]", &inode); err == nil {
			inodes = append(inodes, inode)
		}
	}
	return inodes, err
}

// scanSockets calls f with the fields of each line of a socket table in /proc/net, until f returns false.
//
// Package procfs is not used for this. It reads all of the node's TCP sockets, and it fails on the whole unix
// table if any user puts a newline in a socket's name. See parseNetUNIX in
// https://github.com/prometheus/procfs/blob/v0.22.0/net_unix.go
func scanSockets(table string, f func(fields []string) bool) error {
	file, err := os.Open("/proc/thread-self/net/" + table)
	if err != nil {
		return err
	}
	defer file.Close()
	lines := bufio.NewScanner(file)
	lines.Scan() // the heading
	for lines.Scan() && f(strings.Fields(lines.Text())) {
	}
	return lines.Err()
}

// parseSocketAddress reads "0100007F:2809": the address as 32-bit words in the
// machine's byte order, and the port.
func parseSocketAddress(text string) (netip.AddrPort, bool) {
	hexAddr, hexPort, _ := strings.Cut(text, ":")
	raw, addrErr := hex.DecodeString(hexAddr)
	port, portErr := strconv.ParseUint(hexPort, 16, 16)
	for i := 0; i+4 <= len(raw); i += 4 {
		binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
	}
	addr, ok := netip.AddrFromSlice(raw)
	return netip.AddrPortFrom(addr.Unmap(), uint16(port)), ok && addrErr == nil && portErr == nil
}
