package main

import (
	"os/exec"
	"strings"
	"testing"
)

// Building for another system takes minutes, so only a release does that. This finds the usual mistake at once.
func TestThePluginNeedsNothingOfLinux(t *testing.T) {
	const imports = `{{if and .Module .Module.Main}}{{.ImportPath}}: {{join .Imports " "}}{{end}}`
	out, err := exec.Command("go", "list", "-deps", "-f", imports, ".").Output()
	if err != nil || !strings.Contains(string(out), "cmd/inspect/journey:") {
		t.Fatalf("%v: %s", err, out)
	}
	for line := range strings.Lines(string(out)) {
		if strings.Contains(line, "x/sys/unix") || strings.Contains(line, "netlink") {
			t.Error(line)
		}
	}
}
