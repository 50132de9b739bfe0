package files

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/recorder"
)

// watched is a folder that Watch follows. It starts with Services a and b in a.yaml.
type watched struct {
	*recorder.Recorder
	t       *testing.T
	path    string
	reports chan error
}

func watch(t *testing.T) *watched {
	dir := t.TempDir()
	w := &watched{recorder.New(), t, filepath.Join(dir, "a.yaml"), make(chan error, 100)}
	write(t, w.path, service("a", 80)+service("b", 79))
	from := must(Load([]string{dir}))
	write(t, w.path, service("a", 80)+service("b", 80))

	done := make(chan struct{})
	go func() {
		defer close(done)
		Watch(t.Context(), from, w, "node-1", func(_ *Snapshot, err error) { w.reports <- err })
	}()
	t.Cleanup(func() { <-done })
	lab.Must(t, w.report())
	w.Want(t, "service default/b (batch)") // changed before the watch began
	return w
}

func (w *watched) report() error {
	w.t.Helper()
	select {
	case err := <-w.reports:
		return err
	case <-time.After(time.Minute):
		w.t.Fatal("no reload was reported")
		return nil
	}
}

func TestWatchDeliversDifferences(t *testing.T) {
	t.Parallel()
	w := watch(t)
	write(t, w.path, service("a", 80)+service("c", 80))
	w.Want(t, "no service default/b (batch)", "service default/c (batch)")

	other := filepath.Join(filepath.Dir(w.path), "other.yaml")
	write(t, other, string(must(os.ReadFile("testdata/shop.yaml"))))
	w.Want(t, "service default/web (batch)", "slice default/web-1 (batch)", "node node-1 (batch)", "ranges kubernetes [10.96.0.0/12] (batch)")
	lab.Must(t, os.Remove(other))
	w.Want(t, "no service default/web (batch)", "no slice default/web-1 (batch)", "no node (batch)", "ranges kubernetes [] (batch)")
}

func TestBrokenFileLeavesTheLastGoodState(t *testing.T) {
	t.Parallel()
	w := watch(t)
	write(t, w.path, service("a", 81)+"kind: [")
	if err := w.report(); err == nil {
		t.Fatal("a broken file was reported as good")
	}
	write(t, w.path, service("a", 80)+service("b", 80))
	lab.Must(t, w.report())
	w.Want(t)
}

// As after a failed "kubectl get ... > a.yaml".
func TestEmptiedFileKeepsItsObjects(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		emptied string
		remove  func(path string) error
	}{
		"until it is deleted": {"", os.Remove},
		"until it is an empty List": {"\ufeff# made by a script\n---\n", func(path string) error {
			return os.WriteFile(path, []byte("{kind: List, items: []}"), 0o644)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := watch(t)
			write(t, w.path, tc.emptied)
			if err := w.report(); err == nil || !strings.Contains(err.Error(), "a.yaml: the file is empty, so its last objects stay") {
				t.Fatalf("got %v", err)
			}
			w.Want(t)

			// Other files go on, and may take its objects over.
			write(t, filepath.Join(filepath.Dir(w.path), "other.yaml"), service("a", 81))
			w.Want(t, "service default/a (batch)")
			if w.report() == nil {
				t.Error("the empty file is no longer reported")
			}
			lab.Must(t, tc.remove(w.path))
			w.Want(t, "no service default/b (batch)")
			lab.Must(t, w.report())
		})
	}
}

// As with "kubectl get ... > a.yaml" against a slow server.
func TestSlowWriterDropsNothing(t *testing.T) {
	t.Parallel()
	w := watch(t)
	f := must(os.Create(w.path))
	for _, part := range []string{service("a", 81), service("b", 80)} {
		time.Sleep(lossGrace + removalGrace) // the pause is the input
		must(f.WriteString(part))
	}
	lab.Must(t, f.Close())
	lab.Must(t, w.report())
	w.Want(t, "service default/a (batch)")
}

func TestGrace(t *testing.T) {
	snapshot := func(content string) *Snapshot { return must(loadText(t, content)) }
	a, b := service("a", 80), service("b", 80)
	both, onlyA, changed, blank := snapshot(a+b), snapshot(a), snapshot(a+service("b", 81)), snapshot("\n")
	gone := must(Load([]string{t.TempDir()}))

	type step struct {
		at   time.Duration
		seen *Snapshot // nil for a broken file
	}
	const soon = removalGrace / 2
	for name, tc := range map[string]struct {
		steps []step
		want  string
	}{
		"a change applies at once":  {[]step{{0, changed}}, "[service default/b (batch)] [<nil>]"},
		"truncated, then written":   {[]step{{0, blank}, {soon, changed}}, "[service default/b (batch)] [<nil>]"},
		"moved away, then created":  {[]step{{0, gone}, {soon, blank}, {2 * soon, both}}, "[] []"},
		"appended to in steps":      {[]step{{0, blank}, {lossGrace - soon, onlyA}, {lossGrace + soon, both}}, "[] []"},
		"broken for a moment":       {[]step{{0, nil}, {soon, both}}, "[] []"},
		"two saves are timed apart": {[]step{{0, blank}, {soon, both}, {lossGrace + soon, blank}}, "[] []"},
		"broken, and reported once": {[]step{{0, nil}, {lossGrace, nil}, {2 * lossGrace, nil}, {3 * lossGrace, nil}}, "[] [broken]"},
		"an object is removed":      {[]step{{0, onlyA}, {removalGrace, onlyA}}, "[no service default/b (batch)] [<nil>]"},
		"a file stays empty":        {[]step{{0, blank}, {lossGrace, blank}}, "[] [a.yaml: the file is empty"},
	} {
		synctest.Test(t, func(t *testing.T) {
			h, start := recorder.New(), time.Now()
			var reports []error
			w := &watcher{good: both, handler: h, report: func(_ *Snapshot, err error) { reports = append(reports, err) }}
			for _, s := range tc.steps {
				time.Sleep(s.at - time.Since(start))
				if s.seen == nil {
					w.consider(nil, errors.New("broken"))
				} else {
					fresh := *s.seen
					fresh.objects = maps.Clone(fresh.objects)
					w.consider(&fresh, nil)
				}
			}
			if got := fmt.Sprint(h.Take(), reports); !strings.HasPrefix(got, tc.want) {
				t.Errorf("%s: got %s, want %s", name, got, tc.want)
			}
		})
	}
}
