package inspect

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// everyFeature returns dual-stack Services that together use every set and kind of chain.
func everyFeature(r *lab.Rig) (objects []lab.Object) {
	remote := lab.Endpoint{IP: lab.ParseIPs("10.244.2.2", "fd00:244:2::2"), Node: "node2"}
	many := slices.Repeat([]lab.Endpoint{r.A.Endpoint()}, 20)
	for i := range many {
		many[i].IP = many[i].IP.Add(10 + i)
	}
	counted, hashed := map[string]string{model.MetricsAnnotation: "true"}, map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
	for i, s := range []lab.Service{
		{Name: "plain", Endpoints: lab.Endpoints(r.A, r.B)},
		{Name: "empty", Annotations: counted},
		{Name: "large", Endpoints: many, ExternalLocal: true, HealthCheckNodePort: 31000},
		{Name: "elsewhere", Endpoints: []lab.Endpoint{remote}, InternalLocal: true, ExternalLocal: true, Annotations: counted},
		{Name: "sticky", Endpoints: []lab.Endpoint{r.A.Endpoint(), remote}, ExternalLocal: true, AffinitySeconds: 600},
		{Name: "hashed", Endpoints: lab.Endpoints(r.A, r.B), ExternalLocal: true, Annotations: hashed},
		{Name: "hashed-ports", Endpoints: lab.Endpoints(r.A, r.B), Annotations: hashed},
		{Name: "split", Endpoints: lab.Endpoints(r.A, r.B), Annotations: map[string]string{model.SplitAnnotation: "b=5"}},
		{Name: "restricted", Endpoints: lab.Endpoints(r.A),
			SourceRanges: []string{"192.168.0.0/24", "198.51.100.7/32", "fd00::/64"}, Annotations: counted},
	} {
		s.ClusterIP, s.ExternalIP, s.LoadBalancerIP = lab.ClusterIP(i), lab.ExternalIP(i), lab.LoadBalancerIP(i)
		for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP, lab.SCTP} {
			s.Ports = append(s.Ports,
				lab.Port{Name: strings.ToLower(string(protocol)), Protocol: protocol, NodePort: uint16(30000 + i)})
		}
		if s.Name == "hashed" { // each protocol has a table, and nft lists those slowly
			s.Ports = s.Ports[:1]
		}
		if s.Name == "split" || s.Name == "hashed-ports" {
			s.Ports = []lab.Port{s.Ports[0], {Name: "other", Port: 81, TargetPort: lab.OtherPodPort}}
		}
		objects = append(objects, s.Objects()...)
	}
	return objects
}

var (
	nftObject   = regexp.MustCompile(`(?ms)^\t(?:set|map|chain) (\S+) \{$(.*?)^\t\}$`)
	nftElements = regexp.MustCompile(`(?s)elements = \{(.*)\}`)
)

// listing maps each set and chain to its lines. Elements are sorted, since their order means nothing.
func listing(t *testing.T, h *lab.Host) map[string][]string {
	objects := map[string][]string{}
	for _, family := range []string{"ip", "ip6"} {
		table := regexp.MustCompile(`table ` + family + ` \S*proxy`).FindString(h.Run(lab.Tool(t, "nft"), "list", "tables"))
		for _, m := range nftObject.FindAllStringSubmatch(h.NFT("list "+table), -1) {
			var elements []string
			if list := nftElements.FindStringSubmatch(m[2]); list != nil {
				for e := range strings.SplitSeq(list[1], ",") {
					elements = append(elements, strings.TrimSpace(e))
				}
			}
			slices.Sort(elements)
			objects[table+" "+m[1]] = append(strings.Split(nftElements.ReplaceAllString(m[2], ""), "\n"), elements...)
		}
	}
	return objects
}

func TestRenderLoadsAsTheDaemonsRuleset(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{
		"ClusterCIDR":         {"--proxy-mode=iptables"},
		"NodeCIDR":            {"--detect-local-mode=NodeCIDR", "--nodeport-addresses=primary,localhost,10.0.0.0/8"},
		"BridgeInterface":     {"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=cbr0"},
		"InterfaceNamePrefix": {"--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=veth"},
		"no detector":         {"--cluster-cidr=", "--masquerade-all", "--proxy-mode=ipvs", "--iptables-masquerade-bit=31"},
	} {
		t.Run(name, func(t *testing.T) {
			r := lab.NewRig(t, append([]string{lab.NFTablesMode}, flags...)...)
			r.Store.Apply(everyFeature(r)...)
			path := filepath.Join(t.TempDir(), "rules.nft")
			if err := os.WriteFile(path, []byte(offline(r, "render").Want(0).Stdout), 0o644); err != nil {
				t.Fatal(err)
			}
			if rules := r.Node.Run(lab.Tool(t, "nft"), "list", "tables"); rules != "" {
				t.Fatalf("render left %s", rules)
			}
			r.Outside.Run(lab.Tool(t, "nft"), "-f", path)
			r.Start()

			daemon, rendered := listing(t, r.Node.Host), listing(t, r.Outside)
			if diff := cmp.Diff(daemon, rendered); diff != "" {
				t.Errorf("-daemon +rendered:\n%.4000s", diff)
			}
			for object, lines := range daemon {
				isSet := strings.HasPrefix(strings.TrimSpace(lines[1]), "type") && !strings.Contains(lines[1], "hook")
				unneeded := strings.Contains(object, "host-addresses") // but on a kernel without fib
				if isSet && !unneeded && !strings.Contains(strings.Join(lines, ""), "flags dynamic") && strings.TrimSpace(lines[len(lines)-1]) == "" {
					t.Errorf("no Service uses %s, so its elements are not compared", object)
				}
			}
		})
	}
}
