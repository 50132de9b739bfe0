package conntrack

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// These tests run the whole worker beside real sockets.

func (k kernel) startWorker(t *testing.T, services Services) *Worker {
	k.nft("add rule inet t arrivals accept")
	m, _ := newMetrics()
	w := New(services, nil, m)
	start(t, w)
	return w
}

func (k kernel) listenUDP(p place) *net.UDPConn {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(p.in(k.family)))
	lab.Must(k.t, err)
	k.t.Cleanup(func() { conn.Close() })
	return conn
}

func TestAPinnedClientFollowsItsService(t *testing.T) {
	eachScope(t, []model.Protocol{model.UDP}, func(t *testing.T, s scope) {
		k, services := newKernel(t, s), newState()
		w := k.startWorker(t, services)
		pinned := k.listenUDP(client(0))
		awaitDelivery := func(what string, to place) {
			receiver := k.listenUDP(to)
			defer receiver.Close()
			lab.Eventually(t, what, func() error {
				_, sendErr := pinned.WriteToUDPAddrPort([]byte("?"), clusterIP.in(s.family))
				lab.Must(t, errors.Join(sendErr, receiver.SetReadDeadline(time.Now().Add(10*time.Millisecond))))
				_, err := receiver.Read(make([]byte, 1))
				return err
			})
		}
		awaitDelivery("an untranslated flow", clusterIP)

		for _, pod := range []place{podA, podB} {
			k.nft(k.dnat(client(0), pod))
			services.set(s.frontend(clusterIP), pod)
			w.scanners[s].request()
			awaitDelivery("the new endpoint", pod)
		}

		k.nft("flush chain inet t services; add rule inet t services ct state new counter")
		services.forget(s.frontend(clusterIP))
		w.Retire(s.frontend(clusterIP))
		awaitDelivery("the translation to end", clusterIP)
	})
}

func (k kernel) listenTCP(p place) net.Listener {
	return lab.Listen(k.t, p.in(k.family).String())
}

func (k kernel) dialTCP(from place) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	dialer := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(from.on(0).in(k.family))}
	return dialer.DialContext(ctx, "tcp", clusterIP.in(k.family).String())
}

func TestARepeatedSYNConnectsAndEstablishedTCPSurvives(t *testing.T) {
	eachScope(t, onlyTCP, func(t *testing.T, s scope) {
		k, services := newKernel(t, s), newState()
		w := k.startWorker(t, services)
		k.listenTCP(podA)
		leaving := k.listenTCP(podB)
		held, early, misled := client(0), client(1), client(2)

		k.nft(k.dnat(held, podB) + k.dnat(misled, podB))
		heldConn, err := k.dialTCP(held)
		lab.Must(t, err)
		defer heldConn.Close()
		server, err := leaving.Accept()
		lab.Must(t, err)
		defer server.Close()

		k.nft("insert rule inet t arrivals tcp flags & (syn | ack) == syn " + k.ip() + " daddr != " + podA.in(s.family).Addr().String() + " drop")
		results := make(chan error, 2)
		for _, c := range []place{early, misled} {
			go func() {
				conn, err := k.dialTCP(c)
				if err == nil {
					conn.Close()
				}
				results <- err
			}()
		}
		lab.Eventually(t, "both SYNs", func() error {
			if !k.tracked(early) || !k.tracked(misled) {
				return errGone
			}
			return nil
		})

		k.nft(k.dnat(held, podA) + k.dnat(early, podA) + k.dnat(misled, podA))
		services.set(s.frontend(clusterIP), podA)
		w.scanners[s].request()
		lab.Must(t, errors.Join(<-results, <-results))

		_, err = heldConn.Write([]byte("?"))
		lab.Must(t, errors.Join(err, server.SetReadDeadline(time.Now().Add(lab.Patience))))
		if _, err := io.ReadFull(server, make([]byte, 1)); err != nil {
			t.Errorf("the established connection: %v", err)
		}
	})
}
