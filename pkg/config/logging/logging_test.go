package logging

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/options"
)

// logged changes to l from the other format, and returns the lines of a fixed series of calls.
func logged(t *testing.T, l options.Logging) []string {
	t.Helper()
	l.File, l.FileOnly = filepath.Join(t.TempDir(), "log"), true
	if err := errors.Join(Start(options.Logging{File: l.File, FileOnly: true, JSON: !l.JSON}), Update(l)); err != nil {
		t.Fatal(err)
	}
	klog.InfoS("Synced", "took", time.Second, "service", klog.KRef("shop", "web"))
	klog.ErrorS(errors.New("no \"room\""), "Failed")
	klog.Warningf("port %d] is taken", 80)
	klog.Errorf("gave up")
	klog.V(2).InfoS("Detail")
	klog.V(3).InfoS("Too much detail")
	text, err := os.ReadFile(l.File)
	if err != nil {
		t.Fatal(err)
	}
	return strings.Split(strings.TrimSpace(string(text)), "\n")
}

func TestTextLog(t *testing.T) {
	want := []string{
		`I "Synced" took="1s" service="shop/web"`,
		`E "Failed" err="no \"room\""`,
		`W port 80] is taken`,
		`E gave up`,
		`I "Detail"`,
	}
	stamp := regexp.MustCompile(`\d{4} [\d:.]+ +\d+ logging_test.go:\d+\]`)
	for _, l := range []options.Logging{{Verbosity: 2}, {VModule: "logging_test=2"}} {
		got := logged(t, l)
		for i := range got {
			got[i] = stamp.ReplaceAllString(got[i], "")
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%+v (-want +got):\n%s", l, diff)
		}
	}
}

func TestJSONLog(t *testing.T) {
	want := []map[string]any{
		{"v": 0.0, "msg": "Synced", "took": "1s", "service": map[string]any{"namespace": "shop", "name": "web"}},
		{"msg": "Failed", "err": `no "room"`},
		{"v": 0.0, "msg": "port 80] is taken"},
		{"msg": "gave up"},
		{"v": 2.0, "msg": "Detail"},
	}
	start := time.Now().UnixMilli()
	var got []map[string]any
	for _, line := range logged(t, options.Logging{JSON: true, Verbosity: 2}) {
		var record map[string]any
		if err := json.Unmarshal([]byte(line), &record); err != nil {
			t.Fatalf("%s: %v", line, err)
		}
		ts, _ := record["ts"].(float64)
		if caller, _ := record["caller"].(string); int64(ts) < start || !strings.Contains(caller, "logging_test.go:") || strings.Count(line, `"caller"`) != 1 {
			t.Errorf("wrong time or caller in %s", line)
		}
		delete(record, "ts")
		delete(record, "caller")
		got = append(got, record)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestLogFileThatCannotBeOpened(t *testing.T) {
	err := Start(options.Logging{File: filepath.Join(t.TempDir(), "missing", "log")})
	if err == nil || !strings.HasPrefix(err.Error(), "--log-file: ") {
		t.Errorf("got %v", err)
	}
}
