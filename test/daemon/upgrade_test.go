package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/test/lab"
)

// container is a proxy with a mount namespace of its own.
type container struct {
	*lab.Process
	rig *lab.Rig
}

func startContainer(r *lab.Rig, args ...string) container {
	r.Helper()
	line := slices.Concat([]string{"--mount", "env", "KUBE_PROXY_NFTABLES_SKIP_KERNEL_VERSION_CHECK=1", lab.NFTProxy.Path(r)}, args)
	c := container{r.Node.Start(string(lab.NFTProxy), exec.Command("unshare", line...)), r}
	c.AwaitLog("Starting nftproxy")
	return c
}

// ready runs the readiness probe.
func (c container) ready() error {
	got := c.rig.Exec("nsenter", "--mount", "--target", strconv.Itoa(c.Pid()), lab.NFTProxy.Path(c.rig), "check", "ready")
	if got.Status != 0 {
		return fmt.Errorf("%v", got)
	}
	return nil
}

// upgradeRig is a node whose ports are all being probed.
type upgradeRig struct {
	*lab.Rig
	service lab.Service
	old     container
	probes  atomic.Int64
}

const withRelay = "--nodeport-addresses=primary,localhost"

func newUpgradeRig(t *testing.T) *upgradeRig {
	r := &upgradeRig{Rig: lab.NewRig(t, lab.NFTablesMode, withRelay)}
	r.service = lab.NewService(1, r.A).WithHealthCheck()
	r.Apply(append(manyServices(300, 10), r.service)...)
	r.old = startContainer(r.Rig, r.Args()...)
	r.old.Await(lab.Patience, r.old.ready)

	get := func(url string) func() error { return func() error { return r.Node.WantStatus(url, http.StatusOK) } }
	relayed := func(to netip.AddrPort) func() error {
		return func() error { return r.Node.Connect(lab.TCP, to).Want(lab.Answered) }
	}
	checks := []func() error{get(lab.HealthURL + "/healthz"), get(lab.HealthURL + "/livez"), get(lab.HealthURL + "/readyz"), get(lab.MetricsURL + "/healthz")}
	for _, f := range lab.Families {
		checks = append(checks, get("http://"+r.Node.IP.At(f, r.service.HealthCheckNodePort).String()), relayed(lab.Loopback.At(f, r.service.NodePort())))
	}
	var probing sync.WaitGroup
	t.Cleanup(probing.Wait)
	for _, check := range checks {
		probing.Go(func() {
			for i := 0; i < 10_000 && t.Context().Err() == nil; i++ {
				if err := check(); err != nil && t.Context().Err() == nil {
					t.Errorf("a probe failed: %v", err)
					return
				}
				r.probes.Add(1)
				time.Sleep(20 * time.Millisecond)
			}
		})
	}
	r.awaitProbes()
	return r
}

func (r *upgradeRig) awaitProbes() {
	r.Helper()
	before := r.probes.Load()
	lab.Eventually(r, "more probes", func() error {
		if r.probes.Load() < before+50 && !r.Failed() {
			return errors.New("too few")
		}
		return nil
	})
}

// wantFollowed shows that some process writes the rules.
func (r *upgradeRig) wantFollowed(pod *lab.Pod) {
	r.Helper()
	r.service.Endpoints = lab.Endpoints(pod)
	r.Apply(r.service)
	r.AwaitPod(r.Client, r.Frontends(r.service), pod.Name)
	r.awaitProbes()
}

func TestUpgradesFailNoProbe(t *testing.T) {
	r := newUpgradeRig(t)
	for _, pod := range []*lab.Pod{r.B, r.C} {
		next := startContainer(r.Rig, r.Args()...)
		next.Await(lab.Patience, next.ready)
		r.old.AwaitLog("Handed over")
		r.Must(r.old.ready())
		r.wantFollowed(pod)
		r.old.Stop()
		r.awaitProbes()
		r.old = next
	}
	if strings.Contains(r.old.Log(), "\nE") {
		t.Errorf("the log has errors:\n%s", r.old.Log())
	}
}

func TestABrokenUpgradeIsNotReadyAndLeavesTheNodeAlone(t *testing.T) {
	r := newUpgradeRig(t)
	wantHalted := func(next container, pod *lab.Pod) {
		t.Helper()
		r.wantFollowed(pod)
		if next.Running() && next.ready() == nil {
			t.Errorf("the new process is ready:\n%s", next.Log())
		}
		r.Must(r.old.ready())
		next.Kill()
	}
	unreachable := startContainer(r.Rig, "--hostname-override="+r.Node.Name, "--conntrack-max-per-core=0", "--master=http://127.0.0.1:1")
	unreachable.AwaitLog("Waiting")
	wantHalted(unreachable, r.B)

	misnamed := startContainer(r.Rig, r.Args("--hostname-override=another")...)
	misnamed.AwaitLog("does not hand over")
	wantHalted(misnamed, r.C)
}

func TestTheOldProcessServesAgainIfTheNewOnesSyncFails(t *testing.T) {
	lab.NeedOwnedTables(t)
	r := newUpgradeRig(t)
	ownTable(r.Rig, "ip nftproxy") // no load of iptables mode can succeed
	broken := startContainer(r.Rig, r.Args(lab.IPTablesMode)...)
	if broken.Wait().Success() || !strings.Contains(broken.Log(), "the older nftproxy keeps the node") {
		t.Errorf("the new process ended with\n%s", broken.Log())
	}
	r.old.AwaitLog("serves again")
	r.wantFollowed(r.B)
	r.Must(r.old.ready())
}

func TestTheOldProcessServesAgainIfTheNewOneCannotWriteItsGate(t *testing.T) {
	lab.NeedOwnedTables(t)
	r := newUpgradeRig(t)
	ownTable(r.Rig, "ip nat")
	broken := startContainer(r.Rig, r.Args(lab.IPTablesMode)...)
	if broken.Wait().Success() || !strings.Contains(broken.Log(), "keeps the node, since IPv4 is not served") {
		t.Errorf("the new process ended with\n%s", broken.Log())
	}
	r.wantFollowed(r.B)
	r.Must(r.old.ready())
}

// ownTable makes a table that no other process can write to.
func ownTable(r *lab.Rig, table string) {
	r.Helper()
	nft := exec.Command(lab.Tool(r, "nft"), "--interactive")
	commands, err := nft.StdinPipe()
	r.Must(err)
	r.Node.Start("nft", nft)
	r.Cleanup(func() { commands.Close() })
	_, err = fmt.Fprintf(commands, "add table %s { flags owner; }\n", table)
	r.Must(err)
	lab.Eventually(r, "the table", func() error { return wantText(r.Node.NFT("list tables"), table) })
}

// Being root on the host's network is not enough.
func TestOnlyAProcessWithNetAdminGetsTheNode(t *testing.T) {
	r := newUpgradeRig(t)
	r.Must(r.Node.NS.Do(func() error {
		conns, err := (*instance.Control)(nil).DialOthers(t.Context())
		if err != nil || len(conns) != 1 {
			return errors.Join(err, fmt.Errorf("%d control sockets", len(conns)))
		}
		defer conns[0].Close()
		r.Must(instance.Send(conns[0], json.RawMessage(fmt.Sprintf(`{"succeed": {"node": %q}}`, r.Node.Name)), nil))
		if answer, _, err := instance.Receive[json.RawMessage](conns[0]); !errors.Is(err, io.EOF) {
			return fmt.Errorf("the daemon answered %s", answer)
		}
		return nil
	}))
	r.wantFollowed(r.B)
}

func wantText(text, part string) error {
	if !strings.Contains(text, part) {
		return fmt.Errorf("%q is not in %q", part, text)
	}
	return nil
}

// The old pod is deleted only once the new one is ready, so a version that cannot hand over must not stall the update.
func TestAnUpgradeFromAVersionThatCannotHandOver(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	old := r.StartProgram(lab.Format2)
	next := startContainer(r, r.Args()...)
	next.Await(lab.Patience, next.ready)
	old.Stop()
	next.AwaitLog("Loaded all rules")
	r.Must(next.ready())
	r.WantPod(r.Client, r.Frontends(s), "a")
}
