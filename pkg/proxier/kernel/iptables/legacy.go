package iptables

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// legacy is the back end of legacy iptables. An edit reads the whole table, and
// replaces it.
type legacy struct{}

// legacyModule names the core module of legacy iptables, which the kernel does not load on demand. Once that is loaded,
// asking for a table does create the table: see readLoaded.
var legacyModule = model.PerFamily[string]{"ip_tables", "ip6_tables"}

// The socket options and structs of linux/netfilter_ipv4/ip_tables.h. Those of
// IPv6 are the same.
const (
	optionGetInfo, optionGetEntries  = 64, 65
	optionReplace, optionAddCounters = 64, 65
)

type (
	tableName [32]byte
	// hookOffsets holds a place in the blob for each built-in chain.
	hookOffsets [len(Builtins)]uint32

	tableInfo struct { // ipt_getinfo
		name             tableName
		validHooks       uint32
		starts, policies hookOffsets
		entries, size    uint32
	}

	entriesRequest struct { // ipt_get_entries; the blob follows
		name    tableName
		size, _ uint32
	}

	replaceRequest struct { // ipt_replace; the blob follows
		name             tableName
		validHooks       uint32
		entries, size    uint32
		starts, policies hookOffsets
		oldEntries       uint32
		oldCounters      uintptr // where the kernel writes them
	}

	countersRequest struct { // xt_counters_info; the counters follow
		name       tableName
		entries, _ uint32
	}

	counter struct{ packets, bytes uint64 }
)

func (legacy) read(id ID, chains []string) (Table, error) {
	b, err := readLoaded(id)
	if b == nil {
		return Table{}, err
	}
	return b.table(chains), nil
}

func (legacy) uses(id ID) (map[string]int, error) {
	b, err := readLoaded(id)
	if b == nil {
		return nil, err
	}
	uses := b.references()
	for name, c := range b.chains {
		uses[name] += len(c.rules)
	}
	return uses, nil
}

func (l legacy) edit(ctx context.Context, id ID, chains []string, plan Plan) (changed bool, err error) {
	t, err := l.read(id, chains)
	if err != nil || len(plan(t)) == 0 {
		return false, err
	}
	unlock, err := lockXtables(ctx)
	if err != nil {
		return false, err
	}
	defer unlock()
	b, err := readBlob(id)
	if err != nil {
		return false, err
	}
	changes := plan(b.table(chains))
	if len(changes) == 0 {
		return false, nil
	}
	if err := b.apply(changes); err != nil {
		return false, err
	}
	err = writeBlob(id, b)
	return err == nil, err
}

var logNoLock = sync.OnceFunc(func() {
	klog.InfoS("Writing legacy iptables without the xtables lock; mount it from the host to take turns with other writers",
		"path", defaultLockPath)
})

const defaultLockPath = "/run/xtables.lock"

// lockXtables takes the lock that the iptables programs take. A write replaces a whole legacy table, so of two
// writers without the lock, one could undo the other's change.
func lockXtables(ctx context.Context) (unlock func(), err error) {
	const interval, patience = 10 * time.Millisecond, 5 * time.Second
	path := cmp.Or(os.Getenv("XTABLES_LOCKFILE"), defaultLockPath)
	file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	switch {
	case path == defaultLockPath && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EROFS)):
		// The container mounts no lock, as on RKE2. kube-proxy then locks a file of its
		// own container, which keeps nobody out either. The kernel still refuses our
		// write if the table has gained or lost a rule since we read it.
		logNoLock()
		return func() {}, nil
	case err != nil:
		return nil, fmt.Errorf("%w: a container must mount that file from the host", err)
	}
	err = wait.PollUntilContextTimeout(ctx, interval, patience, true, func(context.Context) (bool, error) {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if errors.Is(err, unix.EWOULDBLOCK) {
			return false, nil
		}
		return true, err
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("wait for another program to release %s: %w", path, err), file.Close())
	}
	return func() { file.Close() }, nil
}

// UntilNextPoll returns how long to wait before looking at legacy iptables, which announces no changes. The polls
// are period apart if a legacy table is in use, and otherwise 10 s. They fall on multiples of that time, so that
// an idle daemon wakes up once for all callers.
func UntilNextPoll(period time.Duration) time.Duration {
	const unused = 10 * time.Second
	if !LegacyLoaded() {
		period = unused
	}
	return time.Until(time.Now().Truncate(period).Add(period))
}

// LegacyLoaded reports whether any legacy table is in use. It is cheap.
func LegacyLoaded() bool {
	return slices.ContainsFunc(model.Families[:], func(family model.Family) bool {
		names, _ := loadedTables(family) // Conn.Read meets the same error, and returns it
		return len(names) > 0
	})
}

func loadedTables(family model.Family) ([]string, error) {
	names, err := os.ReadFile("/proc/thread-self/net/" + legacyModule[family] + "_names")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return strings.Fields(string(names)), err
}

// readLoaded returns nil for a table that is not loaded, since asking the kernel
// for it would load it.
func readLoaded(id ID) (*blob, error) {
	names, err := loadedTables(id.Family)
	if !slices.Contains(names, id.Name) {
		return nil, err
	}
	return readBlob(id)
}

func readBlob(id ID) (*blob, error) {
	var info tableInfo
	var data []byte
	copy(info.name[:], id.Name)
	err := netfilter.Repeat(maxAttempts, errConflict, func() error {
		if err := socketOption(id.Family, unix.SYS_GETSOCKOPT, optionGetInfo, bytesOf(&info)); err != nil {
			return err
		}
		request := aligned(entriesRequest{name: info.name, size: info.size})
		buffer := slices.Concat(request, make([]byte, info.size))
		data = buffer[len(request):]
		return socketOption(id.Family, unix.SYS_GETSOCKOPT, optionGetEntries, buffer)
	})
	if errors.Is(err, unix.ENOPROTOOPT) {
		return nil, fmt.Errorf("%w: run \"modprobe %s\" on the host", err, legacyModule[id.Family])
	}
	if err != nil {
		return nil, err
	}
	return parseBlob(id.Family, info, data)
}

// writeBlob replaces the table. The kernel starts the new table's counters at zero and hands back the old ones, so
// a second call adds those to the rules that stayed.
func writeBlob(id ID, b *blob) error {
	info, data, origins := b.assemble()
	old := make([]counter, b.info.entries)
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&old[0])
	request := aligned(replaceRequest{
		name: info.name, validHooks: info.validHooks, entries: info.entries, size: info.size,
		starts: info.starts, policies: info.policies,
		oldEntries: b.info.entries, oldCounters: uintptr(unsafe.Pointer(&old[0])),
	})
	if err := socketOption(id.Family, unix.SYS_SETSOCKOPT, optionReplace, append(request, data...)); err != nil {
		return err
	}

	request = aligned(countersRequest{name: info.name, entries: info.entries})
	for _, origin := range origins {
		var count counter
		if origin != noOrigin {
			count = old[origin]
		}
		request = append(request, bytesOf(&count)...)
	}
	return socketOption(id.Family, unix.SYS_SETSOCKOPT, optionAddCounters, request)
}

// socketOption gets or sets an option of the family's IP level.
func socketOption(family model.Family, call, option uintptr, buffer []byte) error {
	fd, err := unix.Socket(model.PerFamily[int]{unix.AF_INET, unix.AF_INET6}[family], unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	level := model.PerFamily[uintptr]{unix.SOL_IP, unix.SOL_IPV6}[family]
	data, size := unsafe.Pointer(&buffer[0]), uint32(len(buffer))
	var errno unix.Errno
	if call == unix.SYS_GETSOCKOPT {
		_, _, errno = unix.Syscall6(call, uintptr(fd), level, option, uintptr(data), uintptr(unsafe.Pointer(&size)), 0)
	} else {
		_, _, errno = unix.Syscall6(call, uintptr(fd), level, option, uintptr(data), uintptr(size), 0)
	}
	switch errno {
	case 0:
		return nil
	case unix.EAGAIN: // the table no longer has the size that the request states
		return errConflict
	}
	return errno
}
