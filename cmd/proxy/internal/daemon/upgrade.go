package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// In a rolling update with maxSurge, the new pod starts beside the old one, which is deleted only
// once the new one is ready. So the new process has to take over, and prove itself, while the old runs:
//
//	new                                    old
//	lists all objects                      serves
//	asks to succeed         ──────────▶    stops writing rules, but goes on answering at its ports
//	                        ◀──────────    sends its listening sockets, and frees the lock
//	takes the lock, loads its rules
//	answers at the ports
//	says that it is done    ──────────▶    stops answering, and waits for the lock
//
// A new process that cannot list never asks. One whose first sync fails exits, and the old one serves
// again, with its ports open throughout. Either way the new pod is not ready, and the update halts.
//
// Different versions have this talk, so the messages may only gain fields.

// request starts a control connection. One of its fields is set.
type request struct {
	// CheckIn asks for the process's [Health], if it is in this mount namespace.
	CheckIn string `json:"checkIn,omitempty"`
	// Succeed asks for the node.
	Succeed *identity `json:"succeed,omitempty"`
}

// identity is what two processes must share for one to be the other's upgrade. Without
// the check, a proxy that somebody starts by hand with a test's manifests would take the node.
type identity struct {
	Node      string   `json:"node"`
	FromFiles []string `json:"fromFiles,omitempty"`
}

// step is any later message.
type step struct {
	// Refusal ends the talk.
	Refusal string `json:"refusal,omitempty"`
	// Port comes with that port's socket.
	Port *bind.Name `json:"port,omitempty"`
	// Done ends the old process's part, and then the new one's.
	Done bool `json:"done,omitempty"`
	// Ready comes with the old process's Done, if that was serving every family.
	Ready bool `json:"ready,omitempty"`
}

const (
	askPeriod = 250 * time.Millisecond
	// unansweredAsks is how often a new process asks before it takes the old one for a version that cannot hand over.
	unansweredAsks = 4
	// lastAnswers is the time that requests get to finish, once their port is no longer accepting.
	lastAnswers = time.Second
)

var errGaveUp = errors.New("the older nftproxy keeps the node")

// successor ends the old process's daemon, as the cause of its context's end.
type successor struct{ conn net.Conn }

func (*successor) Error() string { return "a newer nftproxy takes over" }

func (d *daemon) identity() identity {
	o := d.applied.Load()
	return identity{o.Proxy.NodeName, o.FromFiles}
}

// answerControl serves one connection to the control socket.
func (p *process) answerControl(conn net.Conn) {
	r, _, err := instance.Receive[request](conn)
	switch d := p.holder.Load(); {
	case err != nil:
	case r.CheckIn != "":
		p.answerCheck(conn, r.CheckIn)
	case r.Succeed == nil || d == nil || !instance.Claimed():
	case r.Succeed.Node != d.identity().Node || !slices.Equal(r.Succeed.FromFiles, d.identity().FromFiles):
		_ = instance.Send(conn, step{Refusal: fmt.Sprintf("it serves %+v, and this one %+v", d.identity(), *r.Succeed)}, nil)
	default:
		s := &successor{conn}
		d.fail(s)
		if errors.Is(context.Cause(d.ctx), s) {
			return // handOver has the connection now
		}
	}
	conn.Close()
}

// handOver is the old process's part, once its daemon has stopped. It reports whether the successor has taken over.
func (p *process) handOver(ctx context.Context, s *successor) bool {
	defer s.conn.Close()
	defer context.AfterFunc(ctx, func() { s.conn.Close() })()
	klog.InfoS("Handing over to a newer nftproxy")
	ports := bind.Bound()
	var err error
	for _, port := range ports {
		if socket, dupErr := port.Socket(); dupErr == nil { // or else the successor binds it once it is free
			err = errors.Join(err, instance.Send(s.conn, step{Port: &port.Name}, socket), socket.Close())
		}
	}
	p.lock.Release()
	err = errors.Join(err, instance.Send(s.conn, step{Done: true, Ready: p.standingBy.Load()}, nil))
	last, _, endErr := instance.Receive[step](s.conn)
	if last.Done || ctx.Err() != nil {
		return true
	}
	klog.ErrorS(errors.Join(err, endErr), "The newer nftproxy has given up, so this one serves again")
	for _, port := range ports {
		if socket, err := port.Socket(); err == nil {
			_ = bind.Adopt(port.Name, socket) // or else it is bound anew
		}
	}
	return false
}

// predecessor is a daemon, of this process or another, that answers at the ports until the present one is in sync.
type predecessor struct {
	// release tells it to stop. It may take a while.
	release func()
	// ownProcess is set if nothing would serve in the present one's place, should that fail.
	ownProcess bool
	// ready is set if it was serving every family.
	ready bool
}

// lingering returns the daemon as the predecessor of this process's next one.
func (d *daemon) lingering(ctx context.Context, earlier *predecessor) *predecessor {
	d.health.Rest()
	ports := bind.Bound()
	return &predecessor{ownProcess: true, release: func() {
		for _, port := range ports {
			port.Close()
		}
		_ = runner.Sleep(ctx, lastAnswers)
		d.closePorts()
		if earlier != nil {
			earlier.release()
		}
	}}
}

// askToSucceed is the new process's part, up to the lock. It returns no predecessor if no process
// answers, and an error if one refuses.
func (p *process) askToSucceed(d *daemon) (_ *predecessor, refusal error) {
	claim := instance.Claim()
	defer claim.Release()
	if claim.TryAcquire() != nil {
		return nil, errors.New("another process is asking too")
	}
	conns, _ := p.control.DialOthers(d.ctx) // the next ask tries again
	var found net.Conn
	var ready bool
	for _, conn := range conns {
		if found == nil {
			last := askOne(d.ctx, conn, d.identity())
			if last.Done {
				found, ready = conn, last.Ready
				continue
			}
			if last.Refusal != "" {
				refusal = errors.New(last.Refusal)
			}
		}
		conn.Close()
	}
	if found == nil {
		return nil, refusal
	}
	klog.InfoS("Taking over from an older nftproxy")
	return &predecessor{ready: ready, release: func() {
		_ = instance.Send(found, step{Done: true}, nil) // it may have gone
		found.Close()
	}}, nil
}

// askOne adopts the sockets that a process sends, and returns its last word.
func askOne(ctx context.Context, conn net.Conn, self identity) step {
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	err := instance.Send(conn, request{Succeed: &self}, nil)
	for err == nil {
		s, socket, receiveErr := instance.Receive[step](conn)
		if s.Port == nil {
			return s
		}
		if socket != nil {
			_ = bind.Adopt(*s.Port, socket) // or else it is bound once it is free
		}
		err = receiveErr
	}
	return step{}
}

// giveUpIfSyncFails ends the process if its first sync fails. The older one has rules that work, and should keep them current.
func (d *daemon) giveUpIfSyncFails(ctx context.Context) {
	for !d.synced() && runner.Sleep(ctx, askPeriod) == nil {
		if failure := d.proxier.History().LastError; failure != "" && !d.synced() {
			d.giveUp("the first sync failed: " + failure)
		}
	}
}

func (d *daemon) giveUp(why string) {
	d.fail(fmt.Errorf("%w, since %s", errGaveUp, why))
}

// tryGate says why iptables would not take the first family's gate, which the versions that cannot hand over did without.
func (d *daemon) tryGate() error {
	if families := model.FamiliesIn(d.families); d.options.Proxy.Behavior.Gated && len(families) > 0 {
		return firewall.Try(families[0])
	}
	return nil
}

// acquire takes the lock, by asking its holder to hand over if this process has just started.
func (p *process) acquire(d *daemon) error {
	var asked time.Time
	unanswered, logged := 0, ""
	return p.lock.Acquire(d.ctx, func() {
		why := instance.ErrLocked.Error()
		askIsDue := p.isNew && p.predecessor == nil && time.Since(asked) >= askPeriod
		if askIsDue && d.proxier.View.Summary().Listed {
			var refusal error
			p.predecessor, refusal = p.askToSucceed(d)
			asked = time.Now()
			unanswered++
			if refusal != nil {
				unanswered = 0
				why += ", and does not hand over: " + refusal.Error()
			}
			// An old version's pod is deleted only once this one is ready, so ready it has to be.
			standBy := p.predecessor == nil && unanswered >= unansweredAsks
			if standBy && !p.standingBy.Load() {
				if err := d.tryGate(); err != nil {
					standBy, unanswered = false, 0
					why += ", and this one could not serve in its place: " + err.Error()
				}
			}
			p.standingBy.Store(standBy)
		} else if p.predecessor != nil && p.predecessor.ownProcess {
			p.releasePredecessor() // another process was quicker, and needs the ports
		}
		if p.predecessor == nil && len(why) > len(logged) { // a refusal says more, and is logged too
			logged = why
			logWaiting(why)
		}
	})
}

func (p *process) releasePredecessor() {
	bind.CloseAdopted()
	if p.predecessor != nil {
		p.predecessor.release()
		p.predecessor = nil
	}
}
