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

// This file passes the node to a newer nftproxy, as the package comment describes. The two processes may be of
// different versions, so the messages below may gain fields, but must not change otherwise.

// request starts a control connection. One of its fields is set.
type request struct {
	// CheckIn asks for the process's [Health], if it is in this mount namespace.
	CheckIn string `json:"checkIn,omitempty"`
	// Succeed asks the process to hand the node over to the sender.
	Succeed *identity `json:"succeed,omitempty"`
}

// identity must be the same in two processes for one to hand over to the other. Without this check, a proxy that
// somebody starts by hand with test manifests would take the node.
type identity struct {
	Node      string   `json:"node"`
	FromFiles []string `json:"fromFiles,omitempty"`
}

// step is each message of a hand-over after the request.
type step struct {
	// Refusal says why the old process does not hand over. No message follows it.
	Refusal string `json:"refusal,omitempty"`
	// Port names the listening socket whose descriptor comes with this message.
	Port *bind.Name `json:"port,omitempty"`
	// Done is sent by the old process when it has freed the lock, and by the new one after its first sync.
	Done bool `json:"done,omitempty"`
	// Ready comes with the old process's Done if that process was ready, and so served every family in use.
	Ready bool `json:"ready,omitempty"`
}

const (
	askPeriod = 250 * time.Millisecond
	// unansweredAsks is how many requests may go unanswered before a new process concludes that the old one is a
	// version that cannot hand over.
	unansweredAsks = 4
	// lastAnswers is how long requests in progress get to finish, after their port has stopped accepting.
	lastAnswers = time.Second
)

// errGaveUp ends a new process that cannot serve as well as the one that handed over to it.
var errGaveUp = errors.New("the older nftproxy keeps the node")

// successor is a newer process that has asked for the node. It is an error so that it can be the cause with which the
// old daemon's context is cancelled.
type successor struct{ conn net.Conn }

func (*successor) Error() string { return "a newer nftproxy takes over" }

func (d *daemon) identity() identity {
	o := d.applied.Load()
	return identity{o.Proxy.NodeName, o.FromFiles}
}

// answerControl serves one connection to the control socket, on a goroutine of its own. A request to succeed counts
// only while some process holds [instance.Claim], which proves CAP_NET_ADMIN.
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
		// A socket that is not sent is bound by the successor once we have closed it.
		if socket, dupErr := port.Socket(); dupErr == nil {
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
		// Pass the socket on to our own next daemon. If that fails, it binds the port anew.
		if socket, err := port.Socket(); err == nil {
			_ = bind.Adopt(port.Name, socket) // or else it is bound anew
		}
	}
	return false
}

// predecessor is the daemon that served before the present one. It goes on answering at the ports until the present
// one has synced.
type predecessor struct {
	// release makes it stop answering. It may block for lastAnswers.
	release func()
	// ownProcess is set if it is an earlier daemon of this process. No other process would take the node back, so the
	// present daemon retries a failed first sync instead of exiting.
	ownProcess bool
	// ready is set if it was serving every family.
	ready bool
}

// lingering turns a daemon that has stopped into a predecessor, whose ports answer until it is released. earlier is
// the daemon's own predecessor, or nil, and is released with it.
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

// askToSucceed asks the other processes to hand over. The predecessor that it returns has freed the lock. It returns
// neither a predecessor nor an error if no process answers.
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

// askOne asks one process to hand over, and adopts the sockets that it sends. It returns the Done or the Refusal that
// follows them, or the zero step if the process hangs up.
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

// giveUpIfSyncFails ends the process if its first sync fails. The older process, whose rules work, then serves again.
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

// tryGate checks that iptables would accept our gate in the first family, and changes nothing. It runs before we report
// ready beside a version that cannot hand over, which gets that version's pod deleted. Such a version writes no gate,
// so the node may lack the iptables modules that ours needs.
func (d *daemon) tryGate() error {
	if families := model.FamiliesIn(d.families); d.options.Proxy.Behavior.Gated && len(families) > 0 {
		return firewall.Try(families[0])
	}
	return nil
}

// acquire waits for the lock. A process that has just started also asks the holder to hand over, as soon as it has
// listed all objects.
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
			// A version that cannot hand over frees the lock only when its pod is deleted, and that happens only once
			// our pod is ready. So report ready without serving, if we expect to be able to serve.
			standBy := p.predecessor == nil && unanswered >= unansweredAsks
			if standBy && !p.standingBy.Load() {
				if err := d.tryGate(); err != nil {
					standBy, unanswered = false, 0
					why += ", and this one could not serve in its place: " + err.Error()
				}
			}
			p.standingBy.Store(standBy)
		} else if p.predecessor != nil && p.predecessor.ownProcess {
			// Our successor has given up, but a third process took the lock before we did, and needs the ports.
			p.releasePredecessor()
		}
		// Log the reason once, and again only if a longer one adds detail.
		if p.predecessor == nil && len(why) > len(logged) {
			logged = why
			logWaiting(why)
		}
	})
}

// releasePredecessor makes the predecessor stop answering, and closes those of its sockets that we have no use for.
func (p *process) releasePredecessor() {
	bind.CloseAdopted()
	if p.predecessor != nil {
		p.predecessor.release()
		p.predecessor = nil
	}
}
