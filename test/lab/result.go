package lab

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// Result is how a command ended.
type Result struct {
	Status         int
	Stdout, Stderr string

	t       *testing.T
	command string
}

// Exec runs cmd to its end, which may be a failure.
func Exec(t *testing.T, cmd *exec.Cmd) Result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return Result{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String(), t, cmd.String()}
}

func (r Result) String() string {
	return fmt.Sprintf("%s: status %d\n%s%s", r.command, r.Status, r.Stdout, r.Stderr)
}

// Has reports whether the output has text. A run of white space in the output counts as one space.
func (r Result) Has(text string) bool {
	return strings.Contains(strings.Join(strings.Fields(r.Stdout+r.Stderr), " "), text)
}

// Want expects the exit status, and each text in the output.
func (r Result) Want(status int, texts ...string) Result {
	r.t.Helper()
	missing := slices.DeleteFunc(slices.Clone(texts), r.Has)
	if r.Status != status || len(missing) > 0 {
		r.t.Errorf("want status %d, missing %q, from %v", status, missing, r)
	}
	return r
}

// WantNo expects none of the texts in the output.
func (r Result) WantNo(texts ...string) {
	r.t.Helper()
	if i := slices.IndexFunc(texts, r.Has); i >= 0 {
		r.t.Errorf("want no %q from %v", texts[i], r)
	}
}

// Decode reads JSON output, which may have no field that T lacks.
func Decode[T any](r Result) (v T) {
	r.t.Helper()
	d := json.NewDecoder(strings.NewReader(r.Stdout))
	d.DisallowUnknownFields()
	if err := d.Decode(&v); err != nil {
		r.t.Fatalf("%v, in %v", err, r)
	}
	return v
}
