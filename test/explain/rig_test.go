package explain

import (
	"encoding/json"
	"errors"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// badNews is the exit status of an answer that is a no.
const badNews = 2

// rig is a node with two pods and a client pod, and a client outside.
type rig struct {
	*testing.T
	lab          *lab.Lab
	node         *lab.Node
	a, b, client *lab.Pod
	outside      *lab.Host
	files        *lab.Files
	flags        []string // all that the proxy is given
}

func newRig(t *testing.T, flags ...string) *rig {
	t.Parallel()
	r := &rig{T: t, lab: lab.New(t)}
	r.node = r.lab.AddNode("node1")
	r.node.Zone = "zone1"
	r.a, r.b, r.client, r.outside = r.node.AddPod("a"), r.node.AddPod("b"), r.node.AddPod("client"), r.lab.AddClient("outside", r.node)
	r.files = lab.NewFiles(t, r.node.Object(), lab.ServiceCIDRObject())
	r.flags = append([]string{
		r.files.Flag(), "--hostname-override=node1", "--conntrack-max-per-core=0", "--proxy-mode=nftables", "--cluster-cidr=" + lab.ClusterCIDR.String(),
	}, flags...)
	return r
}

func (r *rig) start() *lab.Proxy { return r.node.StartProxy(lab.NFTProxy, r.flags...) }

// service returns the nth Service: a load balancer with the endpoint a.
func (r *rig) service(n int, name string) lab.Service {
	return lab.Service{
		Name: name, ClusterIP: lab.ClusterIP(n).Only(lab.IPv4), LoadBalancerIP: lab.LoadBalancerIP(n).Only(lab.IPv4),
		Ports: []lab.Port{{Name: "http", NodePort: uint16(30000 + n)}}, Endpoints: lab.Endpoints(r.a),
	}
}

// result is how a command ended.
type result struct {
	*testing.T
	command, stdout, stderr string
	status                  int
}

// nftproxy runs a command on the node.
func (r *rig) nftproxy(args ...string) result {
	r.Helper()
	return execute(r.T, r.node.NS.Command(lab.NFTProxy.Path(r), args...))
}

// await runs a command until its output has text.
func (r *rig) await(text string, args ...string) {
	r.Helper()
	lab.Eventually(r, text, func() error {
		if got := r.nftproxy(args...); !got.has(text) {
			return errors.New(got.stdout + got.stderr)
		}
		return nil
	})
}

// offline runs a command with the daemon's flags, and without any capability.
func (r *rig) offline(args ...string) result {
	r.Helper()
	return execute(r.T, r.node.NS.Command("setpriv", slices.Concat([]string{"--bounding-set=-all", "--inh-caps=-all", lab.NFTProxy.Path(r)}, args, r.flags)...))
}

// in returns the rig for a subtest.
func (r rig) in(t *testing.T) *rig {
	r.T = t
	return &r
}

func execute(t *testing.T, cmd *exec.Cmd) result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return result{t, cmd.String(), stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// want checks the exit status, and that the output has each text. Runs of spaces count as one.
func (r result) want(status int, texts ...string) result {
	r.Helper()
	missing := slices.DeleteFunc(slices.Clone(texts), r.has)
	if r.status != status || len(missing) > 0 {
		r.Errorf("%s: status %d, want %d; missing %q\n%s%s", r.command, r.status, status, missing, r.stdout, r.stderr)
	}
	return r
}

func (r result) wantNo(texts ...string) {
	r.Helper()
	if i := slices.IndexFunc(texts, r.has); i >= 0 {
		r.Errorf("%s: has %q\n%s%s", r.command, texts[i], r.stdout, r.stderr)
	}
}

func (r result) has(text string) bool {
	return strings.Contains(strings.Join(strings.Fields(r.stdout+r.stderr), " "), text)
}

// decode reads JSON output, which may have no field that T lacks.
func decode[T any](r result) (v T) {
	r.Helper()
	d := json.NewDecoder(strings.NewReader(r.stdout))
	d.DisallowUnknownFields()
	if err := d.Decode(&v); err != nil {
		r.Fatalf("%s: %v\n%s%s", r.command, err, r.stdout, r.stderr)
	}
	return v
}
