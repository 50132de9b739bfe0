package host

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const (
	othersRules = `*nat
:CNI-DN-1 -
:KUBE-MARK-MASQ -
-A PREROUTING -m comment --comment "not \" -j KUBE-SERVICES" -j CNI-DN-1
-A CNI-DN-1 -j KUBE-MARK-MASQ
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
COMMIT
*filter
:KUBE-FIREWALL -
-A INPUT -j KUBE-FIREWALL
COMMIT
`
	kubeProxyRules = `*nat
:KUBE-SERVICES -
:KUBE-POSTROUTING -
:KUBE-SVC-A -
:KUBE-SEP-A -
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-SERVICES -j KUBE-SVC-A
-A KUBE-SVC-A -j KUBE-SEP-A
-A KUBE-SEP-A -j KUBE-MARK-MASQ
COMMIT
*filter
:KUBE-FORWARD -
-A FORWARD -j KUBE-FORWARD
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
COMMIT
`
)

// saved returns what iptables-save prints, without what varies.
func saved(t *testing.T, tool string) (lines []string) {
	t.Helper()
	for line := range strings.Lines(run(t, tool+"-save", "")) {
		if line[0] != '#' {
			lines = append(lines, line)
		}
	}
	return lines
}

func wantLeftovers(t *testing.T, want string, exclude ...netip.Prefix) {
	t.Helper()
	if got, err := FindLeftovers(exclude...); fmt.Sprint(got) != want || err != nil {
		t.Fatalf("FindLeftovers() = %v, %v; want %s", got, err, want)
	}
}

func wantRemoved(t *testing.T, want string, exclude ...netip.Prefix) {
	t.Helper()
	wantLeftovers(t, want, exclude...)
	if got, err := RemoveLeftovers(t.Context(), exclude...); fmt.Sprint(got) != want || err != nil {
		t.Fatalf("RemoveLeftovers() = %v, %v; want %s", got, err, want)
	}
	wantLeftovers(t, "[]")
}

func TestChainsOfEitherBackend(t *testing.T) {
	for tool, want := range map[string]string{
		"iptables-nft":     "[6 iptables-nft chains (IPv4)]",
		"ip6tables-nft":    "[6 iptables-nft chains (IPv6)]",
		"iptables-legacy":  "[legacy iptables chains (IPv4)]",
		"ip6tables-legacy": "[legacy iptables chains (IPv6)]",
	} {
		t.Run(tool, func(t *testing.T) {
			isolated(t)
			run(t, tool+"-restore", othersRules)
			before := saved(t, tool)
			wantRemoved(t, "[]")

			run(t, tool+"-restore --noflush", kubeProxyRules)
			wantRemoved(t, want)
			if diff := cmp.Diff(before, saved(t, tool)); diff != "" {
				t.Errorf("rules (-want +got):\n%s", diff)
			}
		})
	}
}

func TestClosedLegacyFirewallKeepsItsAcceptRules(t *testing.T) {
	for _, closing := range []string{"-P FORWARD DROP", "-A FORWARD -m comment --comment last -j REJECT"} {
		t.Run(closing, func(t *testing.T) {
			isolated(t)
			run(t, "iptables-legacy-restore --noflush", othersRules+kubeProxyRules)
			run(t, "iptables-legacy "+closing, "")
			wantRemoved(t, "[legacy iptables chains (IPv4)]")
			run(t, "iptables-legacy -C FORWARD -j KUBE-FORWARD", "")
			run(t, "iptables-legacy -C KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT", "")
		})
	}
}

func TestLegacyTools(t *testing.T) {
	isolated(t)
	run(t, "iptables-legacy-restore --noflush", othersRules+kubeProxyRules)
	path := os.Getenv("PATH")
	offer := func(backend string) {
		t.Setenv("PATH", path)
		dir := t.TempDir()
		for _, suffix := range []string{"-save", "-restore"} {
			program, err := exec.LookPath("iptables-" + backend + suffix)
			check(t, err)
			check(t, os.Symlink(program, filepath.Join(dir, "iptables"+suffix)))
		}
		t.Setenv("PATH", dir)
	}

	offer("nft")
	if found, err := FindLeftovers(); len(found) != 1 || !strings.Contains(found[0].Fix, "iptables-legacy-restore") {
		t.Errorf("FindLeftovers() = %#v, %v; want one, with a fix", found, err)
	}
	removed, err := RemoveLeftovers(t.Context())
	wantError(t, err, "legacy iptables chains (IPv4)")
	if len(removed) > 0 {
		t.Errorf("claims to have removed %v", removed)
	}

	offer("legacy")
	wantRemoved(t, "[legacy iptables chains (IPv4)]")
}

func TestIPVSModesDeviceAndSets(t *testing.T) {
	isolated(t)
	run(t, "ip link add kube-ipvs0 type bridge", "")
	run(t, "ipset restore", `create KUBE-CLUSTER-IP hash:ip,port
add KUBE-CLUSTER-IP 10.96.0.10,udp:53
create KUBE-6-EXTERNAL-IP hash:ip,port family inet6
add KUBE-6-EXTERNAL-IP fd00::1,sctp:9
create KUBE-6-NODE-PORT-TCP bitmap:port range 0-65535
add KUBE-6-NODE-PORT-TCP 30080
create KUBE-6-LOAD-BALANCER-SOURCE-CID hash:ip,port,net family inet6
create KUBE-DST-OTHER hash:ip
`)
	run(t, "iptables-nft-restore", `*filter
:KUBE-IPVS-FILTER -
-A INPUT -j KUBE-IPVS-FILTER
-A KUBE-IPVS-FILTER -m set --match-set KUBE-CLUSTER-IP dst,dst -j RETURN
COMMIT
`)
	sets, err := findIPSets()
	check(t, err)
	const wantSets = "[{KUBE-CLUSTER-IP [10.96.0.10:53/UDP]} {KUBE-6-EXTERNAL-IP [[fd00::1]:9/SCTP]} {KUBE-6-NODE-PORT-TCP [[::]:30080/TCP]} {KUBE-6-LOAD-BALANCER-SOURCE-CID []}]"
	var got []string
	for _, set := range sets {
		got = append(got, fmt.Sprintf("{%s %v}", set.name, set.frontends))
	}
	if fmt.Sprint(got) != wantSets {
		t.Errorf("read %v, want %s", got, wantSets)
	}

	wantRemoved(t, "[1 iptables-nft chain (IPv4) device kube-ipvs0 4 ipsets]")
	if got := run(t, "ipset list -name", ""); got != "KUBE-DST-OTHER\n" {
		t.Errorf("ipsets: %q, want only the other program's", got)
	}
	if got := run(t, "ip link", ""); strings.Contains(got, ipvsLinkName) {
		t.Errorf("links:\n%s", got)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte("\x01\x01\x00\x00\x1c\x00\x01\x00\x06\x00\x01\x00\x02\x00\x00\x00\x08\x00\x03\x00\x0a\x60\x00\x01\x06\x00\x04\x00\x00\x50\x00\x00"))
	f.Add([]byte("\x02\x00\x00\x00\x1c\x00\x08\x80\x18\x00\x07\x80\x0c\x00\x01\x80\x08\x00\x01\x40\x0a\x60\x00\x01\x06\x00\x04\x40\x00\x50\x00\x00"))
	f.Fuzz(func(t *testing.T, message []byte) {
		original := slices.Clone(message)
		if members, _ := decodeMembers(message); len(members) > len(message)/4 {
			t.Errorf("decoding %x gave %v", original, members)
		}
		s, err := decodeVirtualService(message)
		if err == nil && (!slices.Equal(s.description, original[4:]) || !strings.Contains(string(original), string(s.Addr.AsSlice()))) {
			t.Errorf("decoding %x gave %+v", original, s)
		}
	})
}
