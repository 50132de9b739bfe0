package conntrack

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

type flow = conntrack.Flow

var errGone = conntrack.ErrGone

// kernelTable is one scope of the kernel's table.
type kernelTable struct {
	scope
	flows conntrack.Table
}

func (t *kernelTable) dump(visit func(flow) error) error {
	filter := conntrack.Filter{Family: t.family, Protocol: t.protocol, Unanswered: t.protocol == model.TCP}
	return t.flows.Dump(filter, visit)
}

func (t *kernelTable) get(f flow) (flow, error) { return t.flows.Get(f) }
func (t *kernelTable) delete(f flow) error      { return t.flows.Delete(f) }
func (t *kernelTable) close()                   { t.flows.Close() }

func (*kernelTable) spent() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used) // fails only for a bad pointer
	return time.Duration(used.Nano())
}
