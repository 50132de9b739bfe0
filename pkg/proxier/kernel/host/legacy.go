package host

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// legacyFamily is how to reach legacy iptables in one family.
type legacyFamily struct {
	tool, tableList string
	domain, level   int
}

var legacyFamilies = model.PerFamily[legacyFamily]{
	{"iptables", "/proc/thread-self/net/ip_tables_names", unix.AF_INET, unix.SOL_IP},
	{"ip6tables", "/proc/thread-self/net/ip6_tables_names", unix.AF_INET6, unix.SOL_IPV6},
}

func planLegacy() (removals []removal, err error) {
	for _, family := range model.Families {
		l := legacyFamilies[family]
		found, failure := l.hasLeftovers()
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("read legacy %s: %w", l.tool, failure))
		}
		if !found {
			continue
		}
		leftover := Leftover{What: fmt.Sprintf("legacy iptables chains (%s)", family)}
		tool, ok := l.findTool()
		remove := func(ctx context.Context) error { return removeLegacy(ctx, tool) }
		if !ok {
			leftover.Fix = fmt.Sprintf("reboot the node, or restart nftproxy with %[1]s-legacy-save and %[1]s-legacy-restore on PATH", l.tool)
			remove = func(context.Context) error { return errors.New("they need tools that are not here: " + leftover.Fix) }
		}
		removals = append(removals, removal{[]Leftover{leftover}, remove})
	}
	return removals, err
}

// hasLeftovers needs no tools. It looks for a chain that both modes always make.
func (l legacyFamily) hasLeftovers() (bool, error) {
	_, entries, err := l.readLoadedTable("nat")
	// A chain starts with an ERROR target that holds its name. The target's own
	// name takes 29 bytes, and its revision one more.
	header := append([]byte("ERROR"), make([]byte, 25)...)
	return bytes.Contains(entries, append(header, "KUBE-POSTROUTING\x00"...)), err
}

// readLoadedTable returns nothing for a table that is not loaded, since asking
// for it would load it.
func (l legacyFamily) readLoadedTable(name string) (info, entries []byte, err error) {
	names, err := os.ReadFile(l.tableList)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !slices.Contains(strings.Fields(string(names)), name) {
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, err
	}
	return l.readTable(name)
}

// readTable returns a table's description and rules in the kernel's binary form.
func (l legacyFamily) readTable(name string) (info, entries []byte, err error) {
	const (
		getInfo, getEntries = 64, 65 // IPT_SO_GET_INFO, IPT_SO_GET_ENTRIES
		nameSize            = 32
		infoSize            = 84 // struct ipt_getinfo, which ends with the table's size
		entriesOffset       = 40 // in struct ipt_get_entries
	)
	fd, err := unix.Socket(l.domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	defer unix.Close(fd)
	get := func(option int, buffer []byte) error {
		copy(buffer, name)
		size := uint32(len(buffer))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(l.level), uintptr(option),
			uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno != 0 {
			return errno
		}
		return nil
	}
	for attempt := 1; ; attempt++ {
		info = make([]byte, infoSize)
		if err := get(getInfo, info); err != nil {
			return nil, nil, err
		}
		size := info[infoSize-4:]
		entries = make([]byte, entriesOffset+binary.NativeEndian.Uint32(size))
		copy(entries[nameSize:], size)
		// EAGAIN says that the table was replaced between the two calls.
		if err := get(getEntries, entries); !errors.Is(err, unix.EAGAIN) || attempt == maxDumps {
			return info, entries[entriesOffset:], err
		}
	}
}

// findTool returns the name that the legacy tools have before "-save" and
// "-restore".
func (l legacyFamily) findTool() (string, bool) {
	for _, tool := range []string{l.tool + "-legacy", l.tool} {
		_, err := exec.LookPath(tool + "-save")
		if err != nil {
			continue
		}
		version, err := exec.Command(tool+"-restore", "--version").Output()
		if err == nil && !bytes.Contains(version, []byte("nf_tables")) {
			return tool, true
		}
	}
	return "", false
}

func removeLegacy(ctx context.Context, tool string) error {
	saved, err := runTool(ctx, "", tool+"-save")
	if err == nil {
		_, err = runTool(ctx, legacyScript(saved), tool+"-restore", "--noflush", "--wait=10")
	}
	return err
}

func runTool(ctx context.Context, input, name string, args ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %q", name, err, strings.TrimSpace(stderr.String()))
	}
	return string(out), nil
}
