package migrate

import (
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// kube-proxy keeps the clients of each endpoint in an xt_recent list or an
	// nftables set. Their names start with these.
	recentPrefix, setPrefix = "KUBE-SEP-", "affinity-"

	recentDir = "/proc/thread-self/net/xt_recent"
)

// Affinity holds kube-proxy's session affinity records: for each of its lists and sets, the clients and the time
// since each was last seen.
//
// To find an endpoint's records, we compute the name that kube-proxy would give them. The other direction is not
// possible: in iptables mode the name is a hash, and in a large cluster kube-proxy leaves out the comments that
// name the Service.
type Affinity map[string]map[netip.Addr]time.Duration

// ReadAffinity reads the records of kube-proxy's iptables mode, in either back
// end, and of its nftables mode. After an error it returns those that it could read.
func ReadAffinity() (Affinity, error) {
	a := Affinity{}
	if err := errors.Join(a.readRecentLists(), a.readSets()); err != nil {
		return a, fmt.Errorf("read kube-proxy's affinity records: %w", err)
	}
	return a, nil
}

// Clients returns the clients that kube-proxy sent to an endpoint of a Service port, each with the time since its
// last connection.
func (a Affinity) Clients(
	service model.Name, portName string, protocol model.Protocol, endpoint netip.AddrPort,
) map[netip.Addr]time.Duration {
	if len(a) == 0 {
		return nil
	}
	lowerProtocol := strings.ToLower(protocol.String())
	if clients := a[recentName(service, portName, lowerProtocol, endpoint)]; clients != nil {
		return clients
	}
	return a[setName(service, portName, lowerProtocol, endpoint)]
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return base32.StdEncoding.EncodeToString(sum[:])
}

// recentName returns the name of an endpoint's xt_recent list. It must agree with servicePortEndpointChainName in
// https://github.com/kubernetes/kubernetes/blob/003b231867644def61cba182b7c9137d37ff0014/pkg/proxy/iptables/proxier.go
func recentName(service model.Name, portName, protocol string, endpoint netip.AddrPort) string {
	port := strings.TrimSuffix(service.String()+":"+portName, ":")
	return recentPrefix + digest(port + protocol + endpoint.String())[:16]
}

// setName returns the name of an endpoint's nftables set. It must agree with servicePortEndpointChainNameBase in
// https://github.com/kubernetes/kubernetes/blob/01d7de5464ba38091b53e0a4d5077ddde9553c08/pkg/proxy/nftables/proxier.go
func setName(service model.Name, portName, protocol string, endpoint netip.AddrPort) string {
	const maxLength, ellipsis = 240, "..."
	addr := strings.ReplaceAll(endpoint.Addr().String(), ":", ".")
	name := fmt.Sprintf("%s/%s/%s__%s/%d", service, protocol, portName, addr, endpoint.Port())
	name = digest(name)[:8] + "-" + name
	if len(name) > maxLength {
		name = name[:maxLength-len(ellipsis)] + ellipsis
	}
	return setPrefix + name
}

func (a Affinity) add(name string, client netip.Addr, age time.Duration) {
	if a[name] == nil {
		a[name] = map[netip.Addr]time.Duration{}
	}
	a[name][client] = max(age, 0)
}

func (a Affinity) readRecentLists() error {
	lists, err := filepath.Glob(filepath.Join(recentDir, recentPrefix+"*"))
	if err != nil || len(lists) == 0 {
		return err
	}
	now, tick, err := jiffies()
	if err != nil {
		return err
	}
	for _, path := range lists {
		text, err := os.ReadFile(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		for line := range strings.Lines(string(text)) {
			var source string
			var ttl, lastSeen uint64
			if _, err := fmt.Sscanf(line, "src=%s ttl: %d last_seen: %d", &source, &ttl, &lastSeen); err != nil {
				return fmt.Errorf("%s: %w", path, err)
			}
			client, err := netip.ParseAddr(source)
			if err != nil {
				return fmt.Errorf("%s: %w", path, err)
			}
			a.add(filepath.Base(path), client, time.Duration(int(now-lastSeen))*tick)
		}
	}
	return nil
}

// jiffies returns the kernel's tick count, and the length of a tick. xt_recent prints last_seen in that unit, and
// no system call gives it directly. But times(2) returns the same clock in hundredths of a second, and the
// resolution of a coarse clock is one tick. See recent_seq_show in
// https://github.com/torvalds/linux/blob/0079c5aee34880bcee7feee9960f0502c73dc5fa/net/netfilter/xt_recent.c
func jiffies() (now uint64, tick time.Duration, err error) {
	var resolution unix.Timespec
	if err := unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &resolution); err != nil {
		return 0, 0, err
	}
	hundredths, err := unix.Times(new(unix.Tms))
	tick = time.Duration(resolution.Nano())
	return uint64(time.Duration(hundredths) * 10 * time.Millisecond / tick), tick, err
}

func (a Affinity) readSets() error {
	var reader nft.Reader
	defer reader.Close()
	return reader.AddrRecords(setPrefix, func(r nft.AddrRecord) { a.add(r.Set, r.Key, r.Timeout-r.Left) })
}
