package bind

import (
	"maps"
	"net"
	"os"
	"slices"
	"sync"
)

// In an upgrade, the old process sends its listening sockets to the new one. It finds them with [Bound], and the new
// process passes each to [Adopt] before it opens its ports. Both then accept from the same queue, so no client is
// refused in between, and no queued connection is reset when the old process closes its copy.

// process holds this process's sockets.
var process = struct {
	sync.Mutex
	bound   map[*Port]bool
	adopted map[Name]*net.TCPListener
}{bound: map[*Port]bool{}, adopted: map[Name]*net.TCPListener{}}

func register(p *Port) {
	process.Lock()
	defer process.Unlock()
	process.bound[p] = true
}

func unregister(p *Port) {
	process.Lock()
	defer process.Unlock()
	delete(process.bound, p)
}

// Bound lists the ports that are listening.
func Bound() []*Port {
	process.Lock()
	defer process.Unlock()
	return slices.Collect(maps.Keys(process.bound))
}

// Socket returns a new descriptor for the socket of a port that [Bound] listed.
func (p *Port) Socket() (*os.File, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.listener.File()
}

// Adopt stores a listening socket, which the next [Open] of that name uses instead of binding. It closes the file.
func Adopt(name Name, socket *os.File) error {
	defer socket.Close()
	listener, err := net.FileListener(socket)
	if err != nil {
		return err
	}
	process.Lock()
	defer process.Unlock()
	tcp, isTCP := listener.(*net.TCPListener)
	if !isTCP || process.adopted[name] != nil {
		return listener.Close()
	}
	process.adopted[name] = tcp
	return nil
}

func takeAdopted(name Name) *net.TCPListener {
	process.Lock()
	defer process.Unlock()
	defer delete(process.adopted, name)
	return process.adopted[name]
}

// CloseAdopted closes the adopted sockets that nothing has opened.
func CloseAdopted() {
	process.Lock()
	defer process.Unlock()
	for _, listener := range process.adopted {
		listener.Close()
	}
	clear(process.adopted)
}
