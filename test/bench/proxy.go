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
	nftables peerName = "nftables"
	iptables peerName = "iptables"
	// newer is a later kube-proxy, which has a faster layout. No target refers to it.
	newer peerName = "nftables-1.37"
	// floor stands for a proxy that takes no time.
	floor peerName = "floor"
)

// peer is a proxy with its default settings.
type peer struct {
	name          peerName
	program       lab.Program
	args          []string
	minSyncPeriod time.Duration
}

var peers = []peer{
	{nftproxy, lab.NFTProxy, nil, 0},
	{nftables, lab.KubeProxy, []string{"--proxy-mode=nftables"}, time.Second},
	{iptables, lab.KubeProxy, []string{"--proxy-mode=iptables"}, time.Second},
	{newer, "kube-proxy-1.37", []string{"--proxy-mode=nftables"}, time.Second},
}

func parsePeer(text string) (peer, error) {
	for _, p := range peers {
		if p.name == peerName(text) {
			return p, nil
		}
	}
	return peer{}, fmt.Errorf("peer %q is not %s, %s, %s or %s", text, nftproxy, nftables, iptables, newer)
}

// eager returns kube-proxy without its pause between syncs. The flag applies to both modes.
func (p peer) eager() peer {
	p.args, p.minSyncPeriod = append(slices.Clip(p.args), "--iptables-min-sync-period=0"), 0
	return p
}

// proxy is a running peer and its children, which share a process group.
type proxy struct {
	*lab.Process
	peer
	launched time.Time

	// end kills the group, and returns the most memory that it held at once.
	end func() (peakBytes float64)
}

func launch(n *network, p peer, source string) *proxy {
	args := append([]string{source, "--hostname-override=" + nodeName, "--conntrack-max-per-core=0"}, p.args...)
	cmd := exec.Command(p.program.Path(n.t), args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	running := &proxy{peer: p, launched: time.Now()}
	running.Process = n.node.Start(string(p.name), cmd)

	ctx, stop := context.WithCancel(context.Background())
	peak := make(chan float64)
	go func() { peak <- watchPeak(ctx, running.Pid()) }()
	running.end = sync.OnceValue(func() float64 {
		stop()
		bytes := <-peak
		running.signalAll(syscall.SIGKILL)
		running.Wait()
		return bytes
	})
	n.t.Cleanup(func() { running.end() })
	return running
}

func (p *proxy) signalAll(sig syscall.Signal) {
	if p.Running() {
		_ = syscall.Kill(-p.Pid(), sig) // fails only if it has just ended
	}
}

// serveAll returns how long the proxy ran before every target was served, or
// false after limit. Connecting to all of them can take longer than loading
// them, so meanwhile the proxy is stopped, and the clock with it.
func (p *proxy) serveAll(n *network, targets []target, limit time.Duration) (ran time.Duration, ok bool) {
	for start := p.launched; len(targets) > 0; start = time.Now().Add(-ran) {
		if ran, ok = n.await(targets[0], true, start, limit); !ok {
			break
		}
		p.signalAll(syscall.SIGSTOP)
		targets = n.firstUnserved(targets)
		p.signalAll(syscall.SIGCONT)
	}
	return ran, ok
}

// rest waits until the proxy has used under 2% of a core for a whole window.
func (p *proxy) rest(window, limit time.Duration) {
	p.Await(limit, func() error {
		before := usageOf(p.Pid()).cpu
		time.Sleep(window)
		if used := usageOf(p.Pid()).cpu - before; used > window/50 {
			return fmt.Errorf("it is still busy, with %v of CPU in %v", used, window)
		}
		return nil
	})
}
