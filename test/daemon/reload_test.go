package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// awaitMasquerade waits until a pod's connections to a ClusterIP are masqueraded, or are not.
func awaitMasquerade(r *lab.Rig, svc lab.Service, want bool) {
	r.Helper()
	for _, f := range lab.Families {
		lab.Eventually(r, fmt.Sprint("masquerading to be ", want), func() error {
			if o := r.Client.Probe(lab.TCP, svc.ClusterIP.At(f, lab.ServicePort)); o.Verdict != lab.Answered || o.Masqueraded != want {
				return errors.New(o.String())
			}
			return nil
		})
	}
}

func TestReload(t *testing.T) {
	t.Parallel()
	for name, save := range map[string]lab.SaveFunc{"write": lab.WriteInPlace, "rename": lab.RenameOver, "ConfigMap": lab.AsConfigMap} {
		t.Run(name, func(t *testing.T) {
			r := lab.NewRig(t)
			web, sticky := lab.NewService(1, r.A, r.B, r.C), lab.NewService(2, r.A, r.B, r.C)
			sticky.AffinitySeconds = 600
			config := r.NewConfig("mode: nftables", save)
			r.Apply(web, sticky)
			p := r.Start(config.Flag())
			l := r.StartLoad(web)
			stickyIP := sticky.ClusterIP.At(lab.IPv6, lab.ServicePort)
			chosen := r.WantSticky(r.Client, stickyIP)
			awaitMasquerade(r, web, false)
			r.AwaitVerdict(r.Outside, r.Node.SecondIP.Both(web.NodePort()), lab.Refused)

			config.Reload("mode: nftables\nnftables: {masqueradeAll: true}\nnodePortAddresses: [all]", "success")
			awaitMasquerade(r, web, true)
			r.AwaitVerdict(r.Outside, r.Node.SecondIP.Both(web.NodePort()), lab.Answered)
			l.Flow()

			config.Reload("mode: nftables\nclusterCIDR: 10.244.0.0/99", "failure")
			p.AwaitLog("clusterCIDR")
			config.Reload("mode: [", "failure")
			r.AwaitMetric(1, "nftproxy_config_refused")
			l.Flow()
			awaitMasquerade(r, web, true)
			wantBody(r, lab.MetricsURL+"/configz", `"masqueradeAll":true`)

			config.Reload("mode: nftables", "success")
			r.AwaitMetric(0, "nftproxy_config_refused")
			awaitMasquerade(r, web, false)
			r.AwaitVerdict(r.Outside, r.Node.SecondIP.Both(web.NodePort()), lab.Refused)
			if now := r.WantSticky(r.Client, stickyIP); now != chosen {
				t.Errorf("a client with affinity moved from %s to %s", chosen, now)
			}
			if n := p.Metric("nftproxy_config_reloads_total"); n != 4 {
				t.Errorf("%v reloads were counted for 4 changes", n)
			}
			l.WantNoLoss("reloads")
		})
	}
}

// The limits on inotify are those of the test's own user namespace.
func TestReloadOutlastsAShortageOfWatches(t *testing.T) {
	if os.Getenv(inUserNamespace) == "" {
		t.Parallel()
		rerunInUserNamespace(t)
		return
	}
	r := lab.NewRig(t)
	limitWatches := func(n string) { r.Must(os.WriteFile("/proc/sys/user/max_inotify_watches", []byte(n), 0)) }
	web := lab.NewService(1, r.A)
	config := r.NewConfig("mode: nftables", lab.AsConfigMap)
	r.Apply(web)
	p := r.Start(config.Flag())
	config.Reload("mode: nftables\nlogging: {verbosity: 1}", "success")

	limitWatches("0")
	config.Reload("mode: nftables\nnftables: {masqueradeAll: true}", "success")
	p.AwaitLog("fs.inotify.max_user_watches")
	awaitMasquerade(r, web, true)
	for _, pod := range []*lab.Pod{r.B, r.C} {
		web.Endpoints = lab.Endpoints(pod)
		r.Apply(web)
		r.AwaitPod(r.Client, web.ClusterIP.Both(lab.ServicePort), pod.Name)
	}
	config.Reload("mode: nftables", "success")
	awaitMasquerade(r, web, false)

	limitWatches("1000")
	p.AwaitLog("Watching files again")
	config.Reload("mode: nftables\nnftables: {masqueradeAll: true}", "success")
	awaitMasquerade(r, web, true)
}

// As after a failed "kubectl get ... > file".
func TestEmptiedManifestKeepsItsServices(t *testing.T) {
	r := lab.NewRig(t)
	web := lab.NewService(1, r.A)
	manifest, err := json.Marshal(web.Objects())
	r.Must(err)
	path := r.File("dump.json", string(manifest))
	r.Start("--from-files=" + path)
	r.WantPod(r.Client, r.Frontends(web), "a")

	r.Must(lab.WriteInPlace(path, nil))
	r.AwaitMetric(1, "nftproxy_manifests_refused")
	r.Proxy.AwaitLog("the file is empty, so its last objects stay")
	r.WantPod(r.Client, r.Frontends(web), "a")

	r.Must(lab.WriteInPlace(path, []byte("{kind: List, items: []}")))
	r.AwaitMetric(0, "nftproxy_manifests_refused")
	r.AwaitVerdict(r.Outside, r.Node.IP.Both(web.NodePort()), lab.Refused)
}

// A closed firewall accepts by the mark, so its rules and ours must change together.
// markMatch finds the test for the masquerade mark, which KUBE-FORWARD and KUBE-POSTROUTING each have.
var markMatch = regexp.MustCompile(`-m mark (! )?--mark `)

func TestReloadBehindClosedFirewall(t *testing.T) {
	r := lab.NewRig(t)
	r.Node.Restore(lab.IPTablesNFT, lab.ClosedFirewall)
	web := lab.NewService(1, r.A, r.B, r.C)
	config := r.NewConfig("mode: iptables", lab.AsConfigMap)
	r.Apply(web)
	p := r.Start(config.Flag())
	r.AwaitVerdict(r.Outside, r.Node.IP.Both(web.NodePort()), lab.Answered)
	l := r.StartLoad(web)
	l.Add(r.Node.Host, lab.Loopback.At(lab.IPv4, web.NodePort()), lab.TCP)
	for _, bit := range []int{3, 20} {
		config.Reload(fmt.Sprintf("iptables: {masqueradeBit: %d}", bit), "success")
		p.Await(lab.Patience, func() error {
			rules := strings.Join(r.Node.IPTables(lab.IPTablesNFT), "\n")
			if n := len(lab.Families); len(markMatch.FindAllString(rules, -1)) != 2*n || strings.Count(rules, fmt.Sprintf("--mark %#x/", 1<<bit)) != 2*n {
				return errors.New(rules)
			}
			return nil
		})
		l.Flow()
	}
	l.WantNoLoss("changes of masqueradeBit")
}

func TestReloadMovesServers(t *testing.T) {
	r := lab.NewRig(t)
	config := r.NewConfig("", lab.AsConfigMap)
	r.Apply(lab.NewService(1, r.A))
	p := r.Start(config.Flag())
	move := func(health, metrics string) {
		t.Helper()
		config.Set(fmt.Sprintf("healthzBindAddress: %q\nmetricsBindAddress: %q\nenableProfiling: true", health, metrics))
		p.Await(lab.Patience, func() error {
			return errors.Join(
				r.Node.WantStatus("http://"+health+"/readyz", http.StatusOK),
				r.Node.WantStatus("http://"+metrics+"/debug/pprof/", http.StatusOK))
		})
	}

	move("127.0.0.1:7001", "[::1]:7002")
	for _, port := range []uint16{10256, 10249} {
		r.Node.AwaitVerdict(lab.TCP, lab.Loopback.At(lab.IPv4, port), lab.Refused)
	}
	move("[::1]:7002", "127.0.0.1:7001") // each wants the port that the other has
}

func wantBody(r *lab.Rig, url, part string) {
	r.Helper()
	got, err := r.Node.Get(url)
	r.Must(err)
	if got.Status != http.StatusOK || !strings.Contains(got.Body, part) {
		r.Errorf("%s: status %d, want 200 and %q in\n%s", url, got.Status, part, got.Body)
	}
}
