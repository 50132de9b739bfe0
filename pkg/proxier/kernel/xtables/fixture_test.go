package xtables

import (
	"bytes"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var tool = model.PerFamily[string]{"iptables-nft", "ip6tables-nft"}

// fresh gives the test the sandbox's own namespace, with an empty ruleset.
func fresh(t testing.TB) {
	t.Helper()
	run(t, "", "nft", "flush", "ruleset")
}

func run(t testing.TB, input, name string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", name, strings.Join(args, " "), err, &stderr)
	}
	return string(out)
}

func iptables(t testing.TB, command string) {
	t.Helper()
	run(t, "", tool[model.IPv4], strings.Fields(command)...)
}

// restore adds lines in the format of iptables-save to a table.
func restore(t testing.TB, family model.Family, table, lines string) {
	t.Helper()
	run(t, "*"+table+"\n"+strings.TrimSpace(lines)+"\nCOMMIT\n", tool[family]+"-restore", "--noflush")
}

// listing returns the chains and rules of a table, as iptables shows them.
func listing(t testing.TB, family model.Family, table string) string {
	t.Helper()
	var kept strings.Builder
	for line := range strings.Lines(run(t, "", tool[family], "-t", table, "-S")) {
		if !strings.HasPrefix(line, "-P") {
			kept.WriteString(line)
		}
	}
	return strings.TrimSpace(kept.String())
}

func wantListing(t *testing.T, family model.Family, table, want string) {
	t.Helper()
	if diff := cmp.Diff(strings.TrimSpace(want), listing(t, family, table)); diff != "" {
		t.Errorf("%s table %s (-want +got):\n%s", family, table, diff)
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func generation(t *testing.T) (id uint32) {
	t.Helper()
	check(t, eachTable([]string{filterTable}, func(table table) error {
		ids, err := query(table, table.message(unix.NFT_MSG_GETGEN, 0), decodeGeneration)
		if err == nil {
			id = ids[0]
		}
		return err
	}))
	return id
}

func wantNoCommit(t *testing.T, f func() error) {
	t.Helper()
	before := generation(t)
	check(t, f())
	if after := generation(t); after != before {
		t.Errorf("%d commits, want none", after-before)
	}
}
