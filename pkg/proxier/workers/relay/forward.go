package relay

import (
	"io"
	"net"
	"sync"
	"time"

	"k8s.io/klog/v2"
)

const connectTimeout = 5 * time.Second

// forward joins a client to an endpoint until both have finished sending.
func forward(client *net.TCPConn, p *pool) {
	defer client.Close()
	source, _ := client.RemoteAddr().(*net.TCPAddr)
	endpoint := p.pick(source.AddrPort().Addr())
	conn, err := net.DialTimeout("tcp", endpoint.String(), connectTimeout)
	if err != nil {
		klog.V(2).InfoS("Cannot relay a localhost NodePort connection", "service", p.service(), "err", err)
		reset(client)
		return
	}
	defer conn.Close()
	server := conn.(*net.TCPConn)

	var upload sync.WaitGroup
	upload.Go(func() { pipe(server, client) })
	pipe(client, server)
	upload.Wait()
}

// pipe copies one direction. It passes a clean end on as a FIN, and an error as a reset to both sides, so that
// neither takes a broken stream for a complete one.
func pipe(to, from *net.TCPConn) {
	if _, err := io.Copy(to, from); err != nil {
		reset(to)
		reset(from)
		return
	}
	_ = to.CloseWrite() // if the peer has gone, the other direction finds out
}

func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0) // fails only if it is closed already
	conn.Close()
}
