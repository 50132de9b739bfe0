package swap

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// configHead leaves the machine's conntrack limit alone, which the flag cannot beside a file.
const configHead = `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
`

// configFile is a configuration file, and one way to change it.
type configFile struct {
	path string
	save func(text []byte) error
}

func (c configFile) flag() string { return "--config=" + c.path }

func (c configFile) set(fields string) error { return c.save([]byte(configHead + fields + "\n")) }

func (s *site) newConfig(fields string, save func(path string, text []byte) error) configFile {
	s.Helper()
	path := filepath.Join(s.TempDir(), "config.conf")
	c := configFile{path, func(text []byte) error { return save(path, text) }}
	s.must(c.set(fields))
	return c
}

func (s *site) newConfigMap(fields string) configFile { return s.newConfig(fields, swapSymlink) }

func writeInPlace(path string, text []byte) error { return os.WriteFile(path, text, 0o644) }

func renameOver(path string, text []byte) error {
	return errors.Join(writeInPlace(path+".new", text), os.Rename(path+".new", path))
}

// swapSymlink updates a file as kubelet updates a ConfigMap volume.
func swapSymlink(path string, text []byte) error {
	volume, name := filepath.Split(path)
	data := filepath.Join(volume, "..data")
	old, _ := os.Readlink(data) // there is none at first
	dir, err := os.MkdirTemp(volume, "..version")
	if err != nil {
		return err
	}
	err = errors.Join(writeInPlace(filepath.Join(dir, name), text), os.Symlink(filepath.Base(dir), data+"_tmp"), os.Rename(data+"_tmp", data))
	if old == "" {
		return errors.Join(err, os.Symlink(filepath.Join("..data", name), path))
	}
	return errors.Join(err, os.RemoveAll(filepath.Join(volume, old)))
}

// reload changes the file, and waits until the proxy has counted that result.
func (s *site) reload(p *lab.Proxy, c configFile, fields, result string) {
	s.Helper()
	count := func() float64 { return p.Metric("nftproxy_config_reloads_total", `result="`+result+`"`) }
	before := count()
	s.must(c.set(fields))
	p.Await(lab.Patience, func() error {
		if count() == before {
			return fmt.Errorf("no reload with the result %s for %q", result, fields)
		}
		return nil
	})
}

// awaitMasquerade waits until a pod's connections to a ClusterIP are masqueraded, or are not.
func (s *site) awaitMasquerade(svc lab.Service, want bool) {
	s.Helper()
	for _, f := range lab.Families {
		lab.Eventually(s, fmt.Sprint("masquerading to be ", want), func() error {
			if o := s.pod.Probe(lab.TCP, svc.ClusterIP.At(f, servicePort)); o.Verdict != lab.Answered || o.Masqueraded != want {
				return errors.New(o.String())
			}
			return nil
		})
	}
}

func (s *site) awaitNodePort(at lab.IPs, svc lab.Service, v lab.Verdict) {
	s.Helper()
	for _, f := range lab.Families {
		s.outside.AwaitVerdict(lab.TCP, at.At(f, nodePort(svc)), v)
	}
}

func TestReload(t *testing.T) {
	t.Parallel()
	for name, save := range map[string]func(string, []byte) error{"write": writeInPlace, "rename": renameOver, "ConfigMap": swapSymlink} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			web, sticky := newService(s.a, s.b, s.c), newService(s.a, s.b, s.c)
			sticky.AffinitySeconds = 600
			config := s.newConfig("mode: nftables", save)
			p := s.node.StartProxy(lab.NFTProxy, config.flag(), s.files(web, sticky).Flag())
			l := s.startLoad(web)
			stickyProbe := lab.Probe{To: sticky.ClusterIP.At(lab.IPv6, servicePort)}
			chosen := s.wantSticky(s.pod, stickyProbe)
			s.awaitMasquerade(web, false)
			s.awaitNodePort(s.node.SecondIP, web, lab.Refused)

			s.reload(p, config, "mode: nftables\nnftables: {masqueradeAll: true}\nnodePortAddresses: [all]", "success")
			s.awaitMasquerade(web, true)
			s.awaitNodePort(s.node.SecondIP, web, lab.Answered)
			l.flow()

			s.reload(p, config, "mode: nftables\nclusterCIDR: 10.244.0.0/99", "failure")
			p.AwaitLog("clusterCIDR")
			s.reload(p, config, "mode: [", "failure")
			l.flow()
			s.awaitMasquerade(web, true)
			s.wantBody(lab.MetricsURL+"/configz", `"masqueradeAll":true`)

			s.reload(p, config, "mode: nftables", "success")
			s.awaitMasquerade(web, false)
			s.awaitNodePort(s.node.SecondIP, web, lab.Refused)
			if now := s.wantSticky(s.pod, stickyProbe); now != chosen {
				t.Errorf("a client with affinity moved from %s to %s", chosen, now)
			}
			if n := p.Metric("nftproxy_config_reloads_total"); n != 4 {
				t.Errorf("%v reloads were counted for 4 changes", n)
			}
			l.wantNoLoss("reloads")
		})
	}
}

// A closed firewall accepts by the mark, so its rules and ours must change together.
func TestReloadBehindClosedFirewall(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.restore(closedFirewall)
	web := newService(s.a, s.b, s.c)
	config := s.newConfigMap("mode: iptables")
	p := s.node.StartProxy(lab.NFTProxy, config.flag(), s.files(web).Flag())
	s.awaitNodePort(s.node.IP, web, lab.Answered)
	l := s.startLoad(web)
	l.add(s.node.Host, localhost(lab.IPv4, web), lab.TCP)
	for _, bit := range []int{3, 20} {
		s.reload(p, config, fmt.Sprintf("iptables: {masqueradeBit: %d}", bit), "success")
		p.Await(lab.Patience, func() error {
			rules := strings.Join(s.iptables(), "\n")
			if n := len(lab.Families); strings.Count(rules, "--mark ") != n || strings.Count(rules, fmt.Sprintf("--mark %#x/", 1<<bit)) != n {
				return errors.New(rules)
			}
			return nil
		})
		l.flow()
	}
	l.wantNoLoss("changes of masqueradeBit")
}

func TestReloadMovesServers(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	config := s.newConfigMap("")
	p := s.node.StartProxy(lab.NFTProxy, config.flag(), s.files(newService(s.a)).Flag())
	move := func(health, metrics string) {
		t.Helper()
		s.must(config.set(fmt.Sprintf("healthzBindAddress: %q\nmetricsBindAddress: %q\nenableProfiling: true", health, metrics)))
		p.Await(lab.Patience, func() error {
			return errors.Join(
				s.node.WantStatus("http://"+health+"/readyz", http.StatusOK),
				s.node.WantStatus("http://"+metrics+"/debug/pprof/", http.StatusOK))
		})
	}

	move("127.0.0.1:7001", "[::1]:7002")
	for _, port := range []uint16{10256, 10249} {
		s.node.AwaitVerdict(lab.TCP, lab.Loopback.At(lab.IPv4, port), lab.Refused)
	}
	move("[::1]:7002", "127.0.0.1:7001") // each wants the port that the other has
}

func (s *site) wantBody(url, part string) {
	s.Helper()
	r, err := s.node.Get(url)
	s.must(err)
	if r.Status != http.StatusOK || !strings.Contains(r.Body, part) {
		s.Errorf("%s: status %d, want 200 and %q in\n%s", url, r.Status, part, r.Body)
	}
}
