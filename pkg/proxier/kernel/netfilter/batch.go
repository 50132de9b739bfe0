package netfilter

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// Batch is an nftables transaction. The zero value is an empty one.
type Batch struct {
	Encoder
	// GenID, if not zero, makes the commit fail with ERESTART unless that
	// is still the kernel's [Socket.GenID]. Set it before the first Add.
	GenID uint32

	offsets []int
	err     error // set if a rule could not be encoded
}

// BatchError is the kernel's refusal of one message. Nothing of its batch applied.
type BatchError struct {
	// Index counts the calls to Add, from zero.
	Index int
	Err   error
}

func (e *BatchError) Error() string { return e.Err.Error() }
func (e *BatchError) Unwrap() error { return e.Err }

// Errors of a commit.
var (
	ErrTooLarge       = errors.New("the change is too large for one transaction")
	ErrUnknownOutcome = errors.New("the outcome of a commit is unknown")
)

// Add appends one of the NFT_MSG_ operations on a table or, with a name, on a chain
// or a set in it. Unless it is nil, fill adds further attributes to the batch's encoder.
func (b *Batch) Add(t Table, operation int, flags uint16, name string, fill func()) {
	if len(b.Buf) == 0 {
		start := b.begin(Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Resource: unix.NFNL_SUBSYS_NFTABLES})
		if b.GenID != 0 {
			b.Uint32(unix.NFNL_BATCH_GENID, b.GenID)
		}
		b.end(start)
	}
	start := b.begin(Header{Type: NFTables(operation), Flags: flags, Proto: t.Proto})
	b.names(t, operation, name)
	if fill != nil {
		fill()
	}
	b.end(start)
	b.offsets = append(b.offsets, start)
}

// Len returns the number of messages.
func (b *Batch) Len() int { return len(b.offsets) }

// GrowSendBuffer asks for a send buffer of some size, and returns the size of the largest batch that now fits. In
// a user namespace the machine's net.core.wmem_max limits that. The socket must be open.
func (s *Socket) GrowSendBuffer(size int) int {
	_ = s.conn.SetWriteBuffer(size) // the next line reads what the kernel granted
	got, _ := s.conn.WriteBuffer()
	const overhead = 32 // what netlink_sendmsg keeps back
	return got - overhead
}

// Commit applies a batch, and empties it. Unless the error is
// [ErrUnknownOutcome], a batch that fails has changed nothing.
func (s *Socket) Commit(b *Batch) error {
	if b.Len() > 0 {
		b.end(b.begin(Header{Type: unix.NFNL_MSG_BATCH_END, Resource: unix.NFNL_SUBSYS_NFTABLES}))
	}
	return s.Check(b)
}

// Check reports whether the kernel would accept a batch, and empties it. It sends the batch without the message
// that ends it, so the kernel processes every change and then aborts. See nfnetlink_rcv_batch in
// https://github.com/torvalds/linux/blob/003087911af28941a95fa053db0ac36b2ee27207/net/netfilter/nfnetlink.c
func (s *Socket) Check(b *Batch) error {
	if b.Len() == 0 {
		return nil
	}
	defer func() { b.Buf, b.offsets, b.err = b.Buf[:0], b.offsets[:0], nil }()
	if err := cmp.Or(b.err, s.Open()); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()

	firstSeq := s.reserve(b.Len())
	for i, offset := range b.offsets {
		native.PutUint32(b.Buf[offset+seqOffset:], firstSeq+uint32(i))
	}
	// Ask for an acknowledgement of the last message only, because thousands of them would overflow the receive
	// buffer. The kernel reports an error in any message without being asked.
	last := b.Buf[b.offsets[b.Len()-1]+flagsOffset:]
	native.PutUint16(last, native.Uint16(last)|unix.NLM_F_ACK)

	var refused error
	acknowledged := false
	err := s.exchange(b.Buf, func(m Message) {
		switch errno, i := m.errno(), m.seq-firstSeq; {
		case m.Type != unix.NLMSG_ERROR || refused != nil:
		case errno == nil:
			acknowledged = true
		case uint64(i) < uint64(b.Len()):
			refused = &BatchError{int(i), errno}
		default:
			refused = fmt.Errorf("commit: %w", errno)
		}
	})
	switch {
	case refused != nil:
		return refused
	case errors.Is(err, unix.EMSGSIZE):
		return ErrTooLarge
	case err != nil:
		return fmt.Errorf("%w: %w", ErrUnknownOutcome, err)
	case !acknowledged:
		return fmt.Errorf("%w: the kernel did not answer", ErrUnknownOutcome)
	}
	return nil
}
