//go:build e2e

package dropin

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/nftproxy/nftproxy/test/lab"
)

// A startFirewall starts a real firewall that trusts pods to be routed, and opens
// openPort on the node to everyone. It returns the firewall's reload.
type startFirewall func(*node) (reload func())

const openPort, closedPort = lab.PodPort, lab.OtherPodPort

// firewallRoot is the Debian system that hack/install-tools.sh has unpacked, with an /etc of one node's own.
type firewallRoot struct {
	*node
	root, etc string
	bus       string // the address of the node's D-Bus
}

func (n *node) newFirewallRoot() firewallRoot {
	n.Helper()
	r := firewallRoot{
		node: n, root: strings.TrimSpace(n.Node.Run(lab.Tool(n, "firewalls-root"))),
		etc: n.TempDir(), bus: "unix:path=/run/dbus-" + n.Node.Name,
	}
	n.Node.Run("cp", "-RT", filepath.Join(r.root, "etc"), r.etc)
	r.write("passwd", "root:x:0:0::/:/bin/sh\n")
	r.write("group", "root:x:0:\n")
	for _, f := range lab.Families {
		tool := n.backend.Tool(f)
		for _, suffix := range []string{"", "-save", "-restore"} {
			name := strings.TrimSuffix(tool, "-"+string(n.backend)) + suffix
			n.Must(os.Symlink("/usr/sbin/"+tool+suffix, filepath.Join(r.etc, "alternatives", name)))
		}
	}
	return r
}

// write writes a file below /etc.
func (r firewallRoot) write(name, text string) {
	r.Helper()
	r.Must(os.WriteFile(filepath.Join(r.etc, name), []byte(text), 0o644))
}

// enterRoot mounts in a namespace of its own, so that no clean-up of a folder can reach
// through a mount. /run is the sandbox's, where the proxies take the xtables lock too.
const enterRoot = `set -e
root=$1 etc=$2
shift 2
mount --bind "$etc" "$root/etc"
mount -t tmpfs tmpfs "$root/tmp"
for dir in dev proc run; do mount --rbind "/$dir" "$root/$dir"; done
exec chroot "$root" /usr/bin/env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin PYTHONPYCACHEPREFIX=/run/pycache "$@"`

func (r firewallRoot) command(line string) *exec.Cmd {
	args := []string{"--mount", "sh", "-c", enterRoot, "sh", r.root, r.etc, "DBUS_SYSTEM_BUS_ADDRESS=" + r.bus}
	return r.Node.NS.Command("unshare", append(args, strings.Fields(line)...)...)
}

func (r firewallRoot) try(line string) error {
	if out, err := r.command(line).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", line, err, out)
	}
	return nil
}

func (r firewallRoot) run(line string) {
	r.Helper()
	r.Must(r.try(line))
}

// startFirewalld takes firewalld's own back end: "nftables", or "iptables" for the node's.
func startFirewalld(backend string) startFirewall {
	return func(n *node) func() {
		r := n.newFirewallRoot()
		r.write("firewalld/firewalld.conf", "FirewallBackend="+backend+"\n")
		r.write("firewalld/zones/public.xml", fmt.Sprintf(
			`<zone><port protocol="tcp" port="%[1]d"/><port protocol="udp" port="%[1]d"/><forward/></zone>`, openPort))
		r.write("firewalld/zones/trusted.xml", fmt.Sprintf(
			`<zone target="ACCEPT"><source address="%s"/><source address="%s"/></zone>`, lab.ClusterCIDR[lab.IPv4], lab.ClusterCIDR[lab.IPv6]))
		r.write("bus.conf", `<busconfig><listen>`+r.bus+`</listen>
<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>`)

		lab.Start(n, "dbus-daemon", r.command("dbus-daemon --nofork --print-address --config-file=/etc/bus.conf")).AwaitLog(r.bus)
		daemon := lab.Start(n, "firewalld", r.command("firewalld --nofork --nopid --log-target=console"))
		daemon.Await(2*lab.Patience, func() error {
			return r.try("dbus-send --system --print-reply --dest=org.fedoraproject.FirewallD1 " +
				"/org/fedoraproject/FirewallD1 org.fedoraproject.FirewallD1.getDefaultZone")
		})
		r.run("firewall-cmd --state")
		return func() { r.run("firewall-cmd --reload") }
	}
}

func startUFW(n *node) func() {
	r := n.newFirewallRoot()
	r.run("cp -RT /usr/share/ufw/iptables /etc/ufw")
	r.write("ufw/ufw.conf", "ENABLED=no\nLOGLEVEL=off\n")
	r.run(fmt.Sprint("ufw allow ", openPort))
	r.run("ufw route allow in on " + lab.PodInterfacePrefix + "+")
	r.run("ufw --force enable")
	return func() { r.run("ufw reload") }
}
