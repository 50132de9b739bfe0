package main

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

type peerName string

const (
	nftproxy peerName = "nftproxy"
	gated    peerName = "nftproxy-iptables"
	nftables peerName = "nftables"
	iptables peerName = "iptables"
	// floor stands for a proxy that takes no time, and has one rule.
	floor peerName = "floor"
)

const (
	kubeProxyVersion = "1.37"
	hostnameFlag     = "--hostname-override=" + nodeName
)

// peer is a proxy in one mode, and otherwise with its default settings.
type peer struct {
	name          peerName
	title, colour string
	args          []string
	minSyncPeriod time.Duration
}

var peers = []peer{
	{nftproxy, "nftproxy, nftables", "#0072b2", []string{"--proxy-mode=nftables"}, 0},
	{nftables, "kube-proxy " + kubeProxyVersion + ", nftables", "#e69f00", []string{"--proxy-mode=nftables"}, time.Second},
	{gated, "nftproxy, iptables", "#56b4e9", []string{"--proxy-mode=iptables"}, 0},
	{iptables, "kube-proxy " + kubeProxyVersion + ", iptables", "#8c8c8c", []string{"--proxy-mode=iptables"}, time.Second},
}

func parsePeer(text string) (peer, error) {
	if peerName(text) == floor {
		return peer{name: floor}, nil
	}
	for _, p := range peers {
		if p.name == peerName(text) {
			return p, nil
		}
	}
	return peer{}, fmt.Errorf("peer %q is not %s, %s, %s, %s or %s", text, floor, nftproxy, nftables, gated, iptables)
}

func (p peer) isOurs() bool { return p.name == nftproxy || p.name == gated }

func (p peer) path(t lab.TB) string {
	if p.isOurs() {
		return lab.NFTProxy.Path(t)
	}
	return lab.Tool(t, "kube-proxy-"+kubeProxyVersion)
}

// proxy is a running peer and its children, which share a process group.
type proxy struct {
	*lab.Process
	peer
	launched time.Time

	// peak returns the most memory that the group held at once, up to the first call.
	peak func() (bytes float64)
}

func launch(n *network, p peer, flags ...string) *proxy {
	// The conntrack limit is the whole machine's, so no proxy may set it.
	args := slices.Concat([]string{hostnameFlag, "--conntrack-max-per-core=0"}, p.args, flags)
	cmd := exec.Command(p.path(n.t), args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	running := &proxy{peer: p, launched: time.Now()}
	running.Process = n.node.Start(string(p.name), cmd)

	ctx, stop := context.WithCancel(context.Background())
	peak := make(chan float64)
	go func() { peak <- watchPeak(ctx, running.Pid()) }()
	running.peak = sync.OnceValue(func() float64 {
		stop()
		return <-peak
	})
	n.t.Cleanup(running.end)
	return running
}

func (p *proxy) end() {
	p.peak()
	p.signalAll(syscall.SIGKILL)
	p.Wait()
}

func (p *proxy) signalAll(sig syscall.Signal) {
	if p.Running() {
		_ = syscall.Kill(-p.Pid(), sig) // fails only if it has just ended
	}
}

// serveAll returns how long the proxy ran from start until connections did what
// every target asks, or false after limit. Connecting to all of them can take longer
// than loading them, so meanwhile the proxy is stopped, and the clock with it.
func (p *proxy) serveAll(n *network, targets []target, start time.Time, limit time.Duration) (time.Duration, bool) {
	for {
		ran, ok := n.await(targets[0], start, limit)
		if !ok {
			return ran, false
		}
		p.signalAll(syscall.SIGSTOP)
		targets = n.remaining(targets)
		p.signalAll(syscall.SIGCONT)
		if len(targets) == 0 {
			return ran, true
		}
		start = time.Now().Add(-ran)
	}
}

// rest waits until the proxy has used under 2% of a core for a whole window, or reports false after limit.
func (p *proxy) rest(window, limit time.Duration) bool {
	const steps = 4
	var used []time.Duration
	for start := time.Now(); p.Running() && time.Since(start) < limit+window; time.Sleep(window / steps) {
		used = append(used, usageOf(p.Pid()).cpu)
		if last := len(used) - 1; last >= steps && used[last]-used[last-steps] <= window/50 {
			return true
		}
	}
	return false
}

// wakeUpRate returns how often in a second the proxy's threads wake up.
func (p *proxy) wakeUpRate(spell time.Duration) float64 {
	time.Sleep(spell / 2) // the Go runtime goes on giving memory back for a while after any work
	before := wakeUps(p.Pid())
	time.Sleep(spell)
	return (wakeUps(p.Pid()) - before) / spell.Seconds()
}
