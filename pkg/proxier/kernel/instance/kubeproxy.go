package instance

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	defaultMetricsPort, defaultHealthPort = 10249, 10256

	// answerTimeout is spent only on a privileged listener that stays silent.
	answerTimeout = 2 * time.Second
	maxAnswer     = 16 << 10
)

// findKubeProxy returns an idle connection to a live kube-proxy, or nil.
//
// Anyone can listen on its ports and answer as it does, so only listeners of a
// trusted user count. Other ports are left alone: they belong to programs that
// should not get stray requests from us.
func findKubeProxy(ctx context.Context, ports []uint16) (net.Conn, error) {
	listeners, err := trustedListeners(append([]uint16{defaultMetricsPort, defaultHealthPort}, ports...))
	if err != nil {
		return nil, fmt.Errorf("look for a running kube-proxy: %w", err)
	}
	for _, addr := range listeners {
		conn, err := dialListener(ctx, addr)
		if err != nil {
			continue // it has just gone
		}
		if answersAsKubeProxy(conn) {
			return conn, nil
		}
		conn.Close()
	}
	return nil, ctx.Err()
}

func dialListener(ctx context.Context, addr netip.AddrPort) (conn net.Conn, err error) {
	targets := []netip.Addr{addr.Addr()}
	switch loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1}); addr.Addr() {
	case netip.IPv4Unspecified():
		targets = []netip.Addr{loopback}
	case netip.IPv6Unspecified(): // also how Go listens when IPv6 is switched off
		targets = []netip.Addr{netip.IPv6Loopback(), loopback}
	}
	dialer := net.Dialer{Timeout: answerTimeout}
	for _, target := range targets {
		if conn, err = dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(target, addr.Port()).String()); err == nil {
			break
		}
	}
	return conn, err
}

// answersAsKubeProxy recognises either of its servers.
func answersAsKubeProxy(conn net.Conn) bool {
	_ = conn.SetDeadline(time.Now().Add(answerTimeout)) // if this fails, so do the requests
	defer conn.SetDeadline(time.Time{})                 //nolint:errcheck // likewise
	replies := bufio.NewReader(io.LimitReader(conn, maxAnswer))
	get := func(path string) []byte {
		fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: localhost\r\nUser-Agent: nftproxy\r\n\r\n", path)
		response, err := http.ReadResponse(replies, nil)
		if err != nil {
			return nil
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body) // a part of an answer matches nothing
		return body
	}
	if slices.Contains([]string{"iptables", "ipvs", "nftables"}, string(get("/proxyMode"))) {
		return true
	}
	var health struct{ LastUpdated, CurrentTime string }
	return json.Unmarshal(get("/healthz"), &health) == nil && health.LastUpdated != "" && health.CurrentTime != ""
}

// trustedListeners returns the addresses at which a trusted user listens on one
// of ports.
func trustedListeners(ports []uint16) (found []netip.AddrPort, err error) {
	listeners, err := Listeners()
	for _, l := range listeners {
		if trusted(l.UID) && slices.Contains(ports, l.Addr.Port()) {
			found = append(found, l.Addr)
		}
	}
	return found, err
}

// scanSockets calls f with the fields of each socket in one of this network
// namespace's tables, until it returns false.
func scanSockets(table string, f func(fields []string) bool) error {
	file, err := os.Open("/proc/thread-self/net/" + table)
	if err != nil {
		return err
	}
	defer file.Close()
	lines := bufio.NewScanner(file)
	lines.Scan() // the heading
	for lines.Scan() && f(strings.Fields(lines.Text())) {
	}
	return lines.Err()
}

// parseSocketAddress reads "0100007F:2809": the address as 32-bit words in the
// machine's byte order, and the port.
func parseSocketAddress(text string) (netip.AddrPort, bool) {
	hexAddr, hexPort, _ := strings.Cut(text, ":")
	raw, addrErr := hex.DecodeString(hexAddr)
	port, portErr := strconv.ParseUint(hexPort, 16, 16)
	for i := 0; i+4 <= len(raw); i += 4 {
		binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
	}
	addr, ok := netip.AddrFromSlice(raw)
	return netip.AddrPortFrom(addr.Unmap(), uint16(port)), ok && addrErr == nil && portErr == nil
}
