package notify

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

func sh(t *testing.T, script string) {
	t.Helper()
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
}

func start(t *testing.T, setup, path string) *notifier {
	t.Chdir(t.TempDir())
	sh(t, setup)
	n := newNotifier([]string{path}, func(name string) bool { return strings.HasSuffix(name, ".yaml") })
	t.Cleanup(n.close)
	return n
}

func wantChange(t *testing.T, n *notifier) {
	t.Helper()
	if !n.wait(t.Context(), abandonedAfter/2) {
		t.Fatal("no change was reported")
	}
}

func wantNone(t *testing.T, n *notifier) {
	t.Helper()
	if n.wait(t.Context(), 5*quiet) {
		t.Fatal("a change was reported")
	}
}

// Each change is made three times, to show that the watches follow it.
func TestChanges(t *testing.T) {
	// The layout of a ConfigMap volume, and the way the kubelet updates it.
	const volume = "mkdir -p v/..1; echo >v/..1/a.yaml; ln -s ..1 v/..data; ln -s ..data/a.yaml v/a.yaml"
	const swap = `cd v; d=$(mktemp -d ..XXXXXX); echo >$d/a.yaml; ln -s $d ..tmp; mv -T ..tmp ..data`
	for name, tc := range map[string]struct{ setup, path, change string }{
		"written in place":        {"echo >a", "a", "echo >a"},
		"renamed over":            {"echo >a", "./a", "echo >b; mv b a"},
		"moved away and created":  {"echo >a", "a", "mv a a~; echo >a"},
		"made readable":           {"echo >a", "a", "chmod 600 a"},
		"written by another name": {"mkdir d; echo >a; ln a d/b", "a", "echo >d/b"},
		"target of a link":        {`mkdir d; echo >d/b; ln -s "$PWD/d/b" a`, "a", "echo >d/c; mv d/c d/b"},
		"not there yet":           {"", "d/e/a", "rm -rf d; mkdir -p d/e; echo >d/e/a"},
		"loop of links":           {"ln -s a a", "a", "rm a; ln -s a a"},
		"ConfigMap file":          {volume, "v/a.yaml", swap},
		"ConfigMap folder":        {volume, "v", swap},
		"added to a folder":       {"mkdir d", "d/", "mktemp d/XXXXXX.yaml"},
		"removed from a folder":   {"mkdir d; touch d/1.yaml d/2.yaml d/3.yaml", "d", "rm $(ls d/* | head -1)"},
		"folder replaced":         {"mkdir d", "d", "mv d $(mktemp -u XXXXXX); mkdir d"},
		"the working directory":   {"", ".", "echo >a.yaml"},
	} {
		t.Run(name, func(t *testing.T) {
			n := start(t, tc.setup, tc.path)
			for range 3 {
				sh(t, tc.change)
				n.beingWritten() // takes in every event, so that none is left for the next round
				wantChange(t, n)
			}
			if len(n.writing) > 0 || len(n.watches) > 12 {
				t.Errorf("%d writers and %d watches are left", len(n.writing), len(n.watches))
			}
		})
	}
}

func TestOtherFilesAndReadingAreNoChange(t *testing.T) {
	n := start(t, "mkdir d; echo >d/a.yaml", "d")
	sh(t, "echo >d/log; echo >b.yaml; cat d/a.yaml; ls d")
	wantNone(t, n)
}

func TestOpenWriterIsWaitedFor(t *testing.T) {
	n := start(t, "echo >a", "a")
	if n.beingWritten() {
		t.Error("being written before any write")
	}
	f, err := os.Create("a")
	if err != nil {
		t.Fatal(err)
	}
	if !n.beingWritten() {
		t.Error("not being written after a truncation")
	}
	wantNone(t, n)
	f.Close()
	wantChange(t, n)
	if n.beingWritten() {
		t.Error("still being written after the change was reported")
	}
}

func TestReplacedFileIsNotWaitedFor(t *testing.T) {
	n := start(t, "echo >a", "a")
	f, err := os.Create("a")
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	sh(t, "echo >b; mv b a")
	wantChange(t, n)
}
