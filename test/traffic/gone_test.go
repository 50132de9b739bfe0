package traffic

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	resetsMetric = "nftproxy_connections_reset_total"
	// fatalSilence is how long a pod that has left may answer nobody.
	fatalSilence = 10 * time.Second

	// Rules for a pod's own firewall.
	dropAll    = "drop"
	dropProbes = "meta l4proto { icmp, icmpv6 } drop; tcp flags == syn drop"
)

// filter puts rules on what a pod receives, until the function that it returns is called.
func filter(p *lab.Pod, rules string) (remove func()) {
	p.NFT("table inet faults { chain arriving { type filter hook input priority 0; " + rules + "; }; }")
	return func() { p.NFT("delete table inet faults") }
}

func wantReset(o lab.Outcome) error {
	if !errors.Is(o.Err, syscall.ECONNRESET) {
		return fmt.Errorf("%v, want a reset", o)
	}
	return nil
}

func dial(r *lab.Rig, d net.Dialer, to netip.AddrPort) (conn net.Conn) {
	r.Helper()
	r.Must(r.Client.NS.Do(func() (err error) {
		conn, err = d.Dial("tcp", to.String())
		return err
	}))
	r.Cleanup(func() { conn.Close() })
	r.Must(conn.SetDeadline(time.Now().Add(2 * lab.Patience)))
	return conn
}

// fromPort dials from a port that another socket has just had. A child that another test has forked may still hold
// that socket, so the port must be shared.
func fromPort(port int) net.Dialer {
	return net.Dialer{LocalAddr: &net.TCPAddr{Port: port}, Control: func(_, _ string, raw syscall.RawConn) error {
		var optionErr error
		err := raw.Control(func(fd uintptr) {
			optionErr = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
		})
		return errors.Join(err, optionErr)
	}}
}

// mute keeps a host's resets from leaving, until the function that it returns is called.
func mute(h *lab.Host) (unmute func()) {
	h.NFT("table inet mute { chain leaving { type filter hook output priority 0; tcp flags & rst != 0 drop; }; }")
	return func() { h.NFT("delete table inet mute") }
}

// abort closes a connection with a reset. If that is muted, conntrack takes the connection for idle.
func abort(conn net.Conn) error { return errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close()) }

func redial(r *lab.Rig, d net.Dialer, to netip.AddrPort) error {
	d.Timeout = 3 * lab.Patience
	return r.Client.NS.Do(func() error {
		conn, err := d.Dial("tcp", to.String())
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// departure is a Service whose only pod is about to leave it.
type departure struct {
	lab.Service
	pod *lab.Pod
}

func (d *departure) at(f lab.Family) netip.AddrPort { return d.ClusterIP.At(f, lab.ServicePort) }

// All cases share one silence of 10 s.
func TestConnectionsEndOnlyIfTheirPodIsGone(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		far := r.Lab.AddNode("far")
		var all []*departure
		add := func(name string) *departure {
			pod := far.AddPod(name)
			d := &departure{lab.NewService(len(all)+1, pod), pod}
			all = append(all, d)
			return d
		}
		replaced, last, ready, back := add("replaced"), add("last"), add("ready"), add("back")
		busy, slow, unlucky := add("busy"), add("slow"), add("unlucky")
		guarded, forgotten, draining := add("guarded"), add("forgotten"), add("draining")
		// The pod that is replaced stays ready in this Service, so an idle connection to it must not be ended.
		other := &departure{lab.NewService(len(all)+1, replaced.pod), replaced.pod}
		all = append(all, other)
		guarded.pod.NFT("table inet tracking { chain arriving { type filter hook input priority 0; ct state new counter; }; }")
		slow.Ports[0].TargetPort = 9000
		slowListener := slow.pod.Listen(":9000")
		apply := func() {
			var services []lab.Service
			for _, d := range all {
				services = append(services, d.Service)
			}
			r.Apply(services...)
		}
		apply()
		r.Start("-v=4", "--service-metrics", "--avoid-dead-nodes=false")

		var doomed []*lab.Conn
		for _, from := range []*lab.Host{r.Client, r.Outside, r.Node.Host} {
			for _, to := range append(r.Frontends(replaced.Service), last.ClusterIP.Both(lab.ServicePort)...) {
				doomed = append(doomed, from.Hold(to))
			}
		}
		keepalives := net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 120}
		withKeepalives := fromPort(20000)
		withKeepalives.KeepAliveConfig = keepalives
		listening := dial(r, withKeepalives, replaced.at(lab.IPv4))
		_, err := listening.Read(make([]byte, 64))
		r.Must(err)
		idle := r.Client.Hold(replaced.at(lab.IPv6))
		r.Client.Hold(other.at(lab.IPv4))
		stalled6 := r.Outside.Hold(r.Node.IP.At(lab.IPv6, guarded.NodePort()))
		reused := fromPort(20001)
		abandoned := dial(r, reused, forgotten.at(lab.IPv6))
		_, err = abandoned.Read(make([]byte, 64))
		unmute := mute(r.Client)
		r.Must(errors.Join(err, abort(abandoned)))
		unmute()
		stalled := map[string]*lab.Conn{}
		for _, d := range []*departure{ready, draining, back, unlucky, guarded} {
			stalled[d.pod.Name] = r.Client.Hold(d.at(lab.IPv4))
		}
		talking, quiet := r.Client.Hold(busy.at(lab.IPv4)), r.Client.Hold(busy.at(lab.IPv6))
		stalled["busy"] = r.Outside.Hold(busy.LoadBalancerIP.At(lab.IPv4, lab.ServicePort))
		upload := dial(r, net.Dialer{KeepAlive: -1}, slow.at(lab.IPv4))
		download, err := slowListener.Accept()
		r.Must(err)
		defer download.Close()

		filter(replaced.pod, dropAll)
		filter(forgotten.pod, dropAll)
		for _, ip := range last.pod.IP.Strings() {
			r.Node.Run("ip", "route", "add", "blackhole", ip) // as Calico leaves a block's unused addresses
		}
		filter(slow.pod, dropProbes)
		mend := []func(){
			filter(ready.pod, dropAll),
			filter(draining.pod, dropAll),
			filter(back.pod, dropAll),
			// Only its answers to another client show that it lives.
			filter(busy.pod, dropProbes+"; ip saddr != "+r.Client.IP[lab.IPv4].String()+" meta nfproto ipv4 drop"),
			// Only its answers to the node's probes do.
			filter(unlucky.pod, "ip saddr "+r.Client.IP[lab.IPv4].String()+" drop; meta l4proto icmp drop"),
			unlucky.pod.LosePackets(25),
			// A policy denies all new connections, and every segment with data is lost. Only the probes inside a flow get through.
			filter(guarded.pod, "icmpv6 type != echo-request accept; ct state != established drop; tcp flags & psh != 0 drop"),
		}
		replaced.Endpoints, busy.Endpoints = lab.Endpoints(r.A), nil
		forgotten.Endpoints = replaced.Endpoints
		draining.Endpoints[0].State = lab.Draining
		for _, d := range []*departure{last, back, slow, unlucky, guarded} {
			d.Endpoints[0].State = lab.NotReady
		}
		apply()
		r.AwaitPod(r.Client, r.Frontends(replaced.Service), "a")

		began := time.Now()
		var running sync.WaitGroup
		running.Go(func() { _, _ = upload.Write(make([]byte, uploadSize)) }) // the reader reports a failure
		var redialErr error
		running.Go(func() { redialErr = redial(r, reused, forgotten.at(lab.IPv6)) })
		stalled6.AskWithin(0)
		for _, c := range stalled {
			c.AskWithin(0)
		}
		for _, c := range doomed {
			c.AskWithin(0)
		}
		outlast := func(d time.Duration) {
			for time.Since(began) < d {
				r.Must(talking.AskWithin(lab.Patience).WantPod("busy"))
				time.Sleep(100 * time.Millisecond)
			}
		}
		outlast(fatalSilence / 3)
		back.Endpoints[0].State = lab.Ready
		apply()
		outlast(fatalSilence - time.Second)
		if early := r.Proxy.Metric(resetsMetric); early > 0 && time.Since(began) < fatalSilence {
			r.Errorf("%v connections were ended too soon", early)
		}
		ended := len(doomed) + 3 // the listening, the idle and the abandoned one
		lab.Eventually(r, "the resets", func() error {
			r.Must(talking.AskWithin(lab.Patience).WantPod("busy"))
			if got := r.Proxy.Metric(resetsMetric); int(got) < ended {
				return fmt.Errorf("%v, want %d", got, ended)
			}
			return nil
		})
		// That is 20 s, but for an emulated machine.
		if took, limit := time.Since(began), lab.Patience*2/3; took > limit {
			r.Errorf("ended after %v, want %v at most", took, limit)
		}
		for _, c := range doomed {
			r.Must(wantReset(c.Await(lab.Patience)))
		}
		_, err = listening.Read(make([]byte, 64))
		r.Must(wantReset(lab.Outcome{Err: err}))
		r.Must(listening.Close())
		_, err = dial(r, fromPort(20000), replaced.at(lab.IPv4)).Read(make([]byte, 64))
		r.Must(err)

		for _, remove := range mend {
			remove()
		}
		for pod, c := range stalled {
			r.Must(c.Await(lab.Patience).WantPod(pod))
		}
		r.Must(quiet.AskWithin(lab.Patience).WantPod("busy"))
		_, err = io.CopyN(io.Discard, download, uploadSize)
		r.Must(err)
		running.Wait()
		r.Must(redialErr)
		r.Must(stalled6.Await(lab.Patience).WantPod("guarded"))
		r.Must(wantReset(idle.Await(lab.Patience)))
		r.AwaitMetric(float64(ended), resetsMetric)
		r.AwaitMetric(6, "nftproxy_service_connections_reset_total", fmt.Sprintf("service=%q", last.Name))
		r.WantQuietLog()
	})
}

// With multipath or policy routing, a segment that the node sends in a client's name may leave by another
// interface than the client's own. The kernel deletes the conntrack entry of a masqueraded connection for that.
func TestProbesSpareAMasqueradedConnectionOnANodeWithTwoRoutes(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.B)
	s.Ports[0].TargetPort = 9000
	listener := r.B.Listen(":9000")
	second := netlink.NewVeth(netlink.NewLinkAttrs())
	second.Name, second.PeerName, second.PeerNamespace = "second", "second", netlink.NsFd(r.B.NS.Fd())
	r.Must(r.Node.Netlink.LinkAdd(second))
	r.Node.Run("ip", "link", "set", "second", "up")
	r.B.Run("ip", "link", "set", "second", "up")
	r.Node.Run("ip", "route", "add", r.B.IP[lab.IPv4].String(), "dev", "second", "table", "100")
	r.Node.Run("ip", "rule", "add", "iif", lab.Uplink, "lookup", "100")
	r.Apply(s)
	r.Start()

	// The pod reads nothing for now, so the client waits at a closed window.
	var upload net.Conn
	r.Must(r.Outside.NS.Do(func() (err error) {
		upload, err = net.DialTimeout("tcp", r.Node.IP.At(lab.IPv4, s.NodePort()).String(), lab.Patience)
		return err
	}))
	var writing sync.WaitGroup
	defer writing.Wait()
	defer upload.Close()
	download, err := listener.Accept()
	r.Must(err)
	defer download.Close()
	writing.Go(func() { _, _ = upload.Write(make([]byte, uploadSize)) }) // the reader reports a failure
	s.Endpoints[0].State = lab.NotReady
	r.Apply(s)

	for range 3 {
		probe, err := listener.Accept()
		if err != nil {
			t.Fatalf("the daemon has stopped probing, as it does once the conntrack entry is gone: %v", err)
		}
		r.Must(probe.Close())
	}
	r.Must(download.SetDeadline(time.Now().Add(lab.Patience)))
	_, err = io.CopyN(io.Discard, download, uploadSize)
	r.Must(err)
}

// uploadSize is more than both ends' buffers hold.
const uploadSize = 16 << 20

// tallyEndings has a host count, at one hook, the segments that would end a client's connections.
func tallyEndings(h *lab.Host, hook string, client *lab.Host) {
	h.NFT(fmt.Sprintf("table inet tally { chain c { type filter hook %s priority 0; ip saddr %s tcp flags & (rst|fin) != 0 counter; }; }",
		hook, client.IP[lab.IPv4]))
}

func TestAConnectionToAGonePodEndsAfterARestartUnlessThatIsOff(t *testing.T) {
	t.Parallel()
	start := func(flag string) (*lab.Rig, *lab.Conn) {
		r := lab.NewRigOn(t, lab.NewFiles(t, lab.ServiceCIDRObject()), flag)
		s := lab.NewService(1, r.B)
		r.Apply(s)
		r.Start()
		conn := r.Client.Hold(s.ClusterIP.At(lab.IPv4, lab.ServicePort))
		tallyEndings(r.Client, "output", r.Client)
		tallyEndings(r.A.Host, "prerouting", r.Client)
		tallyEndings(r.B.Host, "prerouting", r.Client)
		r.Proxy.Stop()
		filter(r.B, dropAll)
		s.Endpoints = lab.Endpoints(r.A)
		r.Apply(s)
		r.Start()
		conn.AskWithin(0)
		return r, conn
	}
	off, kept := start("--reset-gone=false")
	on, ended := start("--reset-gone=true")
	// The live pod ignores repeated data, so only the answer to the prompt can draw the reset.
	on.A.NFT("table inet faults { chain arriving { type filter hook input priority 0; tcp flags & psh != 0 drop; }; }")
	on.Must(wantReset(ended.Await(lab.Patience)))
	// The reset must be the live pod's own. No segment of the client's may have been turned into one.
	if arrived, sent := counted(on, on.A.Host)+counted(on, on.B.Host), counted(on, on.Client); arrived > sent {
		t.Errorf("%d resets and FINs came in the client's name, and it sent %d", arrived, sent)
	}
	off.Must(kept.Await(time.Second).Want(lab.Dropped))
	off.AwaitMetric(0, resetsMetric)
}

// One client's silence is proof for all, also for more than the daemon can watch.
func TestAllOfAGonePodsConnectionsEndTogether(t *testing.T) {
	const crowd = 10_000
	r := lab.NewRig(t)
	s := lab.NewService(1, r.B)
	s.Ports[0].TargetPort = 9000
	listener := r.B.Listen(":9000")
	r.Apply(s)
	r.Start()
	to := s.ClusterIP.At(lab.IPv4, lab.ServicePort)
	// The crowd is only in conntrack, since a process may not have that many sockets.
	unmute := mute(r.Client)
	mute(r.B.Host)
	for i := range crowd - 1 {
		conn := dial(r, net.Dialer{LocalAddr: &net.TCPAddr{Port: 20000 + i}}, to)
		accepted, err := listener.Accept()
		r.Must(err)
		r.Must(errors.Join(abort(conn), abort(accepted)))
	}
	unmute()
	last := dial(r, net.Dialer{LocalAddr: &net.TCPAddr{Port: 20000 + crowd}, KeepAlive: -1}, to)
	filter(r.B, dropAll)
	s.Endpoints = nil
	r.Apply(s)
	r.AwaitRejection(r.Client, []netip.AddrPort{to})

	began := time.Now()
	r.Must(last.SetDeadline(began.Add(2 * lab.Patience)))
	_, err := last.Write([]byte("?"))
	r.Must(err)
	_, err = last.Read(make([]byte, 1))
	r.Must(wantReset(lab.Outcome{Err: err}))
	r.AwaitMetric(crowd, resetsMetric)
	r.Logf("ended after %v", time.Since(began))
}
