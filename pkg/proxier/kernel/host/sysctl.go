package host

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/utils/cpuset"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
)

const (
	conntrackPrefix = "proc/sys/net/netfilter/nf_conntrack_"
	hashSizeFile    = "sys/module/nf_conntrack/parameters/hashsize"

	// maxScaledLimit caps the nf_conntrack_max that maxPerCore gives on a machine with many cores.
	maxScaledLimit = 1 << 20
)

// root is the directory that holds proc and sys. Some settings are shared by
// the whole machine, so tests have a root of their own.
type root string

const machine root = "/"

func (r root) path(file string) string { return filepath.Join(string(r), file) }

func (r root) read(file string) (int, error) {
	text, err := os.ReadFile(r.path(file))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

func (r root) write(file string, value int) error {
	f, err := os.OpenFile(r.path(file), os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(strconv.Itoa(value))
	return errors.Join(err, f.Close())
}

// Switch is a sysctl of the network namespace that is on or off.
type Switch string

// The switches that kube-proxy's modes turn on.
const (
	RouteLocalnet Switch = "proc/sys/net/ipv4/conf/all/route_localnet"
	IPForward     Switch = "proc/sys/net/ipv4/ip_forward"
)

// On reports whether the switch is on.
func (s Switch) On() bool {
	value, err := machine.read(string(s))
	return err == nil && value != 0
}

// Set writes the switch only if it differs, since /proc/sys may be read-only.
func (s Switch) Set(on bool) error {
	if s.On() == on {
		return nil
	}
	value := 0
	if on {
		value = 1
	}
	if err := machine.write(string(s), value); err != nil {
		return fmt.Errorf("%w; set it to %d on the host, or run nftproxy --init-only with privileges", err, value)
	}
	klog.InfoS("Changed a sysctl", "file", machine.path(string(s)), "to", value)
	return nil
}

// Setting is a kernel setting that is not as the configuration asks.
type Setting struct {
	File       string // absolute, under /proc or /sys
	Have, Want int
	Err        error // why Have is unknown
}

// TuneConntrack writes the conntrack settings that differ from c. The table's
// limit and hash size are only ever raised. Services work without any of this,
// so a failure is logged as a warning, and the other settings are still tried.
func TuneConntrack(c options.Conntrack) {
	loadConntrack()
	for _, s := range machine.tuneConntrack(c) {
		klog.Warningf("Cannot set %s to %d; set it on the host, or run nftproxy --init-only with privileges: %v", s.File, s.Want, s.Err)
	}
}

// PendingConntrack lists what TuneConntrack would write. It changes nothing.
func PendingConntrack(c options.Conntrack) []Setting { return machine.pendingConntrack(c) }

// TCPBeLiberal reports whether conntrack passes TCP packets that are outside
// the window, instead of calling them invalid.
func TCPBeLiberal() bool { return Switch(conntrackPrefix + "tcp_be_liberal").On() }

// SetOOMScoreAdj sets this process's oom_score_adj. Lowering it takes
// CAP_SYS_RESOURCE, so a failure is no reason to stop.
func SetOOMScoreAdj(value int) error {
	const file = "proc/self/oom_score_adj"
	if have, err := machine.read(file); err == nil && have == value {
		return nil
	}
	return machine.write(file, value)
}

// loadConntrack makes the kernel load the conntrack module. On a freshly booted node no rule has needed it yet,
// and its sysctls do not exist until it is loaded.
func loadConntrack() {
	const getStats = 5 // IPCTNL_MSG_CT_GET_STATS
	if _, err := machine.read(conntrackPrefix + "max"); errors.Is(err, fs.ErrNotExist) {
		_ = askNetfilter(netfilter.Conntrack(getStats)) // each setting reports its own failure
	}
}

func (r root) tuneConntrack(c options.Conntrack) (failed []Setting) {
	for _, s := range r.pendingConntrack(c) {
		if s.Err == nil { // without the present value, a write might lower a limit
			s.Err = r.write(s.File, s.Want)
		}
		if s.Err != nil {
			failed = append(failed, s)
			continue
		}
		klog.InfoS("Changed a conntrack setting", "file", s.File, "from", s.Have, "to", s.Want)
	}
	return failed
}

func (r root) pendingConntrack(c options.Conntrack) (pending []Setting) {
	var limit, liberal int
	if c.MaxPerCore > 0 {
		perCore := min(c.MaxPerCore, maxScaledLimit) // so that the product cannot overflow
		scaled := min(perCore*r.onlineCPUs(), maxScaledLimit)
		limit = max(c.Min, scaled)
	}
	if c.TCPBeLiberal {
		liberal = 1
	}
	for _, s := range []struct {
		file    string
		want    int
		atLeast bool
	}{
		{conntrackPrefix + "max", limit, true},
		{hashSizeFile, limit / 4, true},
		{conntrackPrefix + "tcp_timeout_established", seconds(c.TCPEstablished), false},
		{conntrackPrefix + "tcp_timeout_close_wait", seconds(c.TCPCloseWait), false},
		{conntrackPrefix + "tcp_be_liberal", liberal, false},
		{conntrackPrefix + "udp_timeout", seconds(c.UDP), false},
		{conntrackPrefix + "udp_timeout_stream", seconds(c.UDPStream), false},
	} {
		if s.want == 0 {
			continue
		}
		have, err := r.read(s.file)
		higher := have > s.want || have == 0 // a limit of zero is no limit
		satisfied := have == s.want || s.atLeast && higher
		if err != nil || !satisfied {
			pending = append(pending, Setting{"/" + s.file, have, s.want, err})
		}
	}
	return pending
}

// seconds rounds up, so that a short timeout does not become none at all.
func seconds(d time.Duration) int { return int((d + time.Second - 1) / time.Second) }

// onlineCPUs counts the host's CPUs. The runtime counts only those that this
// process may use, but the table serves every pod.
func (r root) onlineCPUs() int {
	list, _ := os.ReadFile(r.path("sys/devices/system/cpu/online")) // such as "0-3,6"
	online, _ := cpuset.Parse(strings.TrimSpace(string(list)))
	return cmp.Or(online.Size(), runtime.NumCPU()) // a container may hide the file
}
