package lab

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Server answers each TCP or SCTP connection, each later write on one, and
// each UDP datagram with a line: its name, the source it saw, and its port.
type Server struct {
	listeners []*net.TCPListener
	name      string
	datagrams atomic.Int64
	muted     atomic.Bool
}

// Datagrams returns how many UDP datagrams have arrived.
func (s *Server) Datagrams() int64 { return s.datagrams.Load() }

// Crash closes the TCP ports, so that the kernel refuses new connections.
func (s *Server) Crash() {
	for _, l := range s.listeners {
		// A child that another test has just forked holds the socket too, and closing alone would leave it accepting.
		if raw, err := l.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
		}
		l.Close()
	}
}

// Mute stops the answers to UDP datagrams.
func (s *Server) Mute() { s.muted.Store(true) }

// Serve answers TCP, UDP and SCTP at each of addrs until the lab ends.
func (h *Host) Serve(name string, addrs ...netip.AddrPort) *Server {
	h.t.Helper()
	s := &Server{name: name}
	for _, addr := range addrs {
		h.check(h.NS.Do(func() error {
			tcp, err := listen(addr.String())
			if err != nil {
				return err
			}
			h.t.Cleanup(func() { tcp.Close() })
			s.listeners = append(s.listeners, tcp)
			go s.serveStreams(tcp, addr.Port())

			udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(addr))
			if err != nil {
				return err
			}
			h.t.Cleanup(func() { udp.Close() })
			go s.serveDatagrams(udp, addr.Port())

			sctp, err := s.serveSCTP(addr)
			if err != nil {
				return err
			}
			h.t.Cleanup(func() { sctp.Close() })
			return nil
		}))
	}
	return s
}

// Listen holds a TCP port in the caller's own network namespace until the test ends.
func Listen(t TB, address string) net.Listener {
	t.Helper()
	l, err := net.Listen("tcp", address)
	Must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// Listen opens a TCP port until the lab ends. Accept gives up after [Patience].
func (h *Host) Listen(address string) net.Listener {
	h.t.Helper()
	var l *net.TCPListener
	h.check(h.NS.Do(func() (err error) {
		l, err = listen(address)
		return err
	}))
	h.t.Cleanup(func() { l.Close() })
	h.check(l.SetDeadline(time.Now().Add(Patience)))
	return l
}

// listen turns off Go's keepalives. With them, a pod that a test has cut off would show life again after 15 s.
func listen(address string) (*net.TCPListener, error) {
	l, err := (&net.ListenConfig{KeepAlive: -1}).Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	return l.(*net.TCPListener), nil
}

func (s *Server) answer(source netip.Addr, port uint16) []byte {
	return fmt.Appendf(nil, "%s %s %d\n", s.name, source.Unmap(), port)
}

// parseAnswer reads a Server's line, as received by a client that sent from source.
func parseAnswer(line []byte, source netip.Addr) Outcome {
	o := Outcome{Verdict: Answered}
	var seen string
	_, err := fmt.Sscanf(string(line), "%s %s %d\n", &o.Pod, &seen, &o.Port)
	if err == nil {
		o.Source, err = netip.ParseAddr(seen)
	}
	if err != nil {
		return failed(fmt.Errorf("answer %q: %w", line, err))
	}
	o.Masqueraded = o.Source != source
	return o
}

func (s *Server) serveStreams(l net.Listener, port uint16) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			peer, _ := conn.RemoteAddr().(*net.TCPAddr)
			answer := s.answer(peer.AddrPort().Addr(), port)
			for buf := make([]byte, 64); ; {
				if _, err := conn.Write(answer); err != nil {
					return
				}
				if _, err := conn.Read(buf); err != nil {
					return
				}
			}
		}()
	}
}

func (s *Server) serveDatagrams(conn *net.UDPConn, port uint16) {
	for buf := make([]byte, 64); ; {
		_, peer, err := conn.ReadFromUDPAddrPort(buf)
		if err != nil {
			return
		}
		s.datagrams.Add(1)
		if !s.muted.Load() {
			_, _ = conn.WriteToUDPAddrPort(s.answer(peer.Addr(), port), peer) // the client reports a lost answer
		}
	}
}
