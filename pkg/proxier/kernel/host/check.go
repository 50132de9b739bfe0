// Package host deals with the machine around the rules: whether it can run
// nftproxy, its addresses, and its kernel settings.
package host

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// SkipKernelCheckEnv names the variable with which kube-proxy's users vouch for
// an old kernel that has the fixes backported.
const SkipKernelCheckEnv = "KUBE_PROXY_NFTABLES_SKIP_KERNEL_VERSION_CHECK"

const minMajor, minMinor = 5, 10

// Unfit is a reason why nftproxy cannot work on a host.
type Unfit struct {
	Cause, Fix string
	Err        error // may be nil
}

func (u *Unfit) Unwrap() error { return u.Err }

func (u *Unfit) Error() string {
	if u.Err == nil {
		return u.Cause + ": " + u.Fix
	}
	return fmt.Sprintf("%s: %s (%v)", u.Cause, u.Fix, u.Err)
}

// Check returns an [Unfit] if nftproxy cannot work here. It changes nothing.
func Check() error {
	if err := CheckRelease(); err != nil {
		return err
	}
	return CheckAccess()
}

// CheckRelease is the part of Check that is about the kernel's version.
func CheckRelease() error {
	if os.Getenv(SkipKernelCheckEnv) != "" {
		return nil
	}
	return checkRelease(KernelRelease())
}

// CheckAccess is the part of Check that is about reaching nftables.
func CheckAccess() error {
	return explainNFTables(askNetfilter(netfilter.NFTables(unix.NFT_MSG_GETGEN)))
}

// askNetfilter sends an empty request to a netfilter subsystem, and returns only the error. The kernel loads the
// subsystem's module if it must.
func askNetfilter(request netfilter.Type) error {
	var socket netfilter.Socket
	defer socket.Close()
	return socket.Do(netfilter.Header{Type: request, Flags: unix.NLM_F_ACK}, nil, nil)
}

// KernelRelease returns what "uname -r" prints.
func KernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}

func checkRelease(release string) error {
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err != nil {
		return &Unfit{
			Cause: fmt.Sprintf("cannot tell the kernel's version from %q", release),
			Fix:   fmt.Sprintf("if it is %d.%d or later, set %s=1", minMajor, minMinor, SkipKernelCheckEnv),
		}
	}
	if major < minMajor || major == minMajor && minor < minMinor {
		return &Unfit{
			Cause: fmt.Sprintf("kernel %s is older than %d.%d", release, minMajor, minMinor),
			Fix:   fmt.Sprintf("upgrade it; %s=1 skips this check, after which nftproxy doctor says whether the rules load", SkipKernelCheckEnv),
		}
	}
	return nil
}

func explainNFTables(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.EPERM):
		return &Unfit{"nftproxy needs CAP_NET_ADMIN", "run it as root, or add NET_ADMIN to the container's capabilities", err}
	case errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.EOPNOTSUPP), errors.Is(err, unix.EINVAL):
		return &Unfit{
			"the kernel has no nftables", `run "modprobe nf_tables" on the host, or use a kernel with CONFIG_NF_TABLES`, err,
		}
	}
	return &Unfit{"cannot reach nftables", "check that no security policy forbids netlink sockets", err}
}

// Families reports which IP families the kernel has, and has enabled. A family
// needs no address to count: it may get one later.
func Families() model.PerFamily[bool] { return machine.families() }

func (r root) families() (has model.PerFamily[bool]) {
	_, err := os.Stat(r.path("proc/sys/net/ipv4"))
	has[model.IPv4] = err == nil
	disabled, err := r.read("proc/sys/net/ipv6/conf/all/disable_ipv6")
	has[model.IPv6] = err == nil && disabled == 0
	return has
}
