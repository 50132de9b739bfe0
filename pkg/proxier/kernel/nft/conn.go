// Package nft writes the ruleset to the kernel over netlink, reads it back, and
// notices when something else changes it.
//
// google/nftables encodes the expressions and knows the data types. The
// messages around them are made here, because the library acknowledges every
// one, cuts long element lists short, and cannot write what nft needs in order
// to load its own listing.
package nft

import (
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// ErrTooLarge means that an update does not fit in one transaction. A load
// has no such limit.
var ErrTooLarge = errors.New("the change is too large for one transaction")

const (
	sendBuffer = 4 << 20
	// stageSize keeps each hold of the kernel's lock to a few milliseconds, and
	// fits the default buffer, which is all that a rootless node may have.
	stageSize = 128 << 10
)

// Conn writes the tables of the network namespace that it was opened in.
// Update, Load, Collect and Former are for one goroutine; the rest are for any.
type Conn struct {
	*Reader
	slow    *Reader // for affinity maps, which can take seconds that a load must not wait for
	largest int     // the most bytes that one transaction can have

	mu     sync.Mutex // held for each transaction
	writer *socket

	monitor *Monitor // nil if there is none

	generation int                              // the one that serves
	records    model.PerFamily[map[string]bool] // the affinity maps that it uses
	litter     bool                             // the tables may hold something else
	suspicious bool                             // the last load was refused
}

// Open changes nothing in the kernel.
func Open() (*Conn, error) {
	reader, err := OpenReader()
	if err != nil {
		return nil, err
	}
	slow, err := OpenReader()
	if err != nil {
		return nil, errors.Join(err, reader.Close())
	}
	writer, err := openSocket(0)
	if err != nil {
		return nil, errors.Join(err, reader.Close(), slow.Close())
	}
	const overhead = 32 // what netlink_sendmsg keeps back
	return &Conn{Reader: reader, slow: slow, writer: writer, largest: grow(writer.fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, sendBuffer) - overhead}, nil
}

// Close leaves the rules in place.
func (c *Conn) Close() error { return errors.Join(c.writer.close(), c.Reader.Close(), c.slow.Close()) }

// Generation returns the generation that the last successful Load made.
func (c *Conn) Generation() int { return c.generation }

func (c *Conn) transaction() *batch { return &batch{conn: c} }
func (c *Conn) stages() *batch      { return &batch{conn: c, stageAt: min(stageSize, c.largest/2)} }

// Update applies d as one transaction. After a [*rule.Refusal] nothing has
// changed. After any other error the tables are in doubt, and need a Load.
func (c *Conn) Update(d *rule.Delta) error {
	apply := func(apart bool) error {
		b := c.transaction()
		b.apart = apart
		b.delta(c.generation, d)
		return b.commit()
	}
	// Here, an element that exists is a sign of drift and not of a bad Service.
	err := apply(false)
	if f := blamable(err, unix.EEXIST); f != nil && f.mixed {
		err = apply(true)
	}
	if err != nil {
		return blame(err, unix.EEXIST)
	}
	c.noteRecords(d.AddSets, true)
	c.noteRecords(d.DeleteSets, false)
	return nil
}

func (c *Conn) noteRecords(sets []rule.Change[*rule.Set], used bool) {
	for _, s := range sets {
		if !used {
			delete(c.records[s.Family], s.Object.Name)
		} else if s.Object.Records {
			c.records[s.Family][s.Object.Name] = true
		}
	}
}

// blamable returns the failure in err, unless it says more about the node or
// the state of the tables than about what was sent.
func blamable(err error, innocent ...error) *failure {
	var f *failure
	innocent = append(innocent, unix.ENOENT, unix.ENOMEM, unix.ENOBUFS, unix.EPERM, unix.EBUSY, unix.EAGAIN, unix.EINTR)
	if !errors.As(err, &f) || slices.Contains(innocent, f.err) {
		return nil
	}
	return f
}

// blame turns err into a refusal if one Service is at fault.
func blame(err error, innocent ...error) error {
	if f := blamable(err, innocent...); f != nil && f.service != nil && !f.mixed {
		return &rule.Refusal{Service: *f.service, Set: f.set, Err: err}
	}
	return err
}

// Try reports whether the kernel would take d, which must build its objects
// from nothing. The transaction is never committed.
func (c *Conn) Try(d *rule.Delta) error {
	const unused = 1 << 30
	b := c.transaction()
	for _, family := range familiesOf(d).list() {
		b.add(subject{kind: unix.NFT_MSG_NEWTABLE, family: family, name: rule.TableName}, unix.NLM_F_CREATE, nil)
	}
	if b.delta(unused, d); b.err != nil || len(b.subjects) == 0 {
		return b.err
	}
	return b.send()
}

// Unsupported reports whether an error of Try means that the kernel lacks a feature.
func Unsupported(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP)
}

// Cleanup deletes the tables, if they exist.
func (c *Conn) Cleanup() error {
	b := c.transaction()
	for _, family := range model.Families {
		t, err := c.table(family)
		if err != nil {
			return err
		}
		if t.exists {
			b.deleteTable(family)
		}
	}
	return b.commit()
}

type familySet model.PerFamily[bool]

func familiesOf(d *rule.Delta) (families familySet) {
	for _, c := range d.PutChains {
		families[c.Family] = true
	}
	return families
}

func (s familySet) list() []model.Family {
	return slices.DeleteFunc(slices.Clone(model.Families[:]), func(f model.Family) bool { return !s[f] })
}
