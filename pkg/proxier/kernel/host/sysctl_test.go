package host

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	limitFile = conntrackPrefix + "max"
	cpuFile   = "sys/devices/system/cpu/online"
)

func fakeRoot(t *testing.T, files map[string]string) root {
	t.Helper()
	r := root(t.TempDir())
	for file, content := range files {
		lab.Must(t, os.MkdirAll(filepath.Dir(r.path(file)), 0o755))
		lab.Must(t, os.WriteFile(r.path(file), []byte(content+"\n"), 0o644))
	}
	return r
}

func (r root) want(t *testing.T, file string, want int) {
	t.Helper()
	if got, err := r.read(file); got != want || err != nil {
		t.Errorf("%s = %d, %v; want %d", file, got, err, want)
	}
}

// The limit and the hash size are the whole machine's: never test them for real.
func TestConntrackLimit(t *testing.T) {
	defaults := options.Conntrack{MaxPerCore: 32768, Min: 131072}
	for name, c := range map[string]struct {
		config              options.Conntrack
		cpus, limit, hash   string
		wantLimit, wantHash int
	}{
		"minimum":        {defaults, "0-1", "65536", "16384", 131072, 32768},
		"for each core":  {defaults, "0-3,6,8-10", "65536", "16384", 262144, 65536},
		"capped":         {defaults, "0-255", "65536", "16384", 1 << 20, 1 << 18},
		"large minimum":  {options.Conntrack{MaxPerCore: 1, Min: 4 << 20}, "0", "65536", "16384", 4 << 20, 1 << 20},
		"never lowered":  {defaults, "0-1", "2000000", "500000", 2000000, 500000},
		"unlimited":      {defaults, "0-1", "0", "16384", 0, 32768},
		"switched off":   {options.Conntrack{Min: 131072}, "0-1", "65536", "16384", 65536, 16384},
		"no list of CPU": {options.Conntrack{MaxPerCore: 400}, "", "1", "1", 400 * runtime.NumCPU(), 100 * runtime.NumCPU()},
	} {
		t.Run(name, func(t *testing.T) {
			r := fakeRoot(t, map[string]string{cpuFile: c.cpus, limitFile: c.limit, hashSizeFile: c.hash})
			if failed := r.tuneConntrack(c.config); len(failed) > 0 {
				t.Errorf("failed: %v", failed)
			}
			r.want(t, limitFile, c.wantLimit)
			r.want(t, hashSizeFile, c.wantHash)
			if pending := r.pendingConntrack(c.config); len(pending) > 0 {
				t.Errorf("would write again: %v", pending)
			}
		})
	}
}

func TestOneFailureStopsNothingElse(t *testing.T) {
	r := fakeRoot(t, map[string]string{cpuFile: "0", limitFile: "unreadable", conntrackPrefix + "udp_timeout": "30"})
	failed := r.tuneConntrack(options.Conntrack{MaxPerCore: 4000, UDP: time.Minute})
	if len(failed) != 2 || failed[0].File != "/"+limitFile || failed[1].File != "/"+hashSizeFile {
		t.Errorf("failed: %v; want the limit and the hash size", failed)
	}
	if _, err := r.read(limitFile); err == nil {
		t.Error("a limit that could not be read was overwritten")
	}
	r.want(t, conntrackPrefix+"udp_timeout", 60)
}

func TestNamespaceSettings(t *testing.T) {
	isolated(t)
	if TCPBeLiberal() {
		t.Error("tcp_be_liberal is on in a new namespace")
	}
	config := options.Conntrack{
		TCPEstablished: 24 * time.Hour, TCPCloseWait: time.Hour,
		UDP: time.Millisecond, UDPStream: 77 * time.Second, TCPBeLiberal: true,
	}
	if pending := PendingConntrack(config); len(pending) != 5 {
		t.Errorf("pending: %v; want all five", pending)
	}
	TuneConntrack(config)
	TuneConntrack(options.Conntrack{})
	machine.want(t, conntrackPrefix+"tcp_timeout_established", 86400)
	machine.want(t, conntrackPrefix+"tcp_timeout_close_wait", 3600)
	machine.want(t, conntrackPrefix+"udp_timeout", 1)
	machine.want(t, conntrackPrefix+"udp_timeout_stream", 77)
	if !TCPBeLiberal() {
		t.Error("tcp_be_liberal is off")
	}
}

func TestOOMScoreAdj(t *testing.T) {
	const file = "proc/self/oom_score_adj"
	have, err := machine.read(file)
	lab.Must(t, err)
	raised := min(have+1, 1000)
	lab.Must(t, SetOOMScoreAdj(raised))
	machine.want(t, file, raised)
	wantError(t, SetOOMScoreAdj(1001), file)
}
