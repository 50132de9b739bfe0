package migrate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	defaultMetricsPort, defaultHealthPort = 10249, 10256

	// answerTimeout bounds the wait for a listener that accepts a connection and then says nothing.
	answerTimeout = 2 * time.Second
	maxAnswer     = 16 << 10
)

// KubeProxy is a live kube-proxy, known by one of its servers. Pods do not share
// process IDs, so there is no process to name.
type KubeProxy struct {
	Address netip.AddrPort `json:"address"`
	// Mode is empty if only the health server was found.
	Mode string `json:"mode,omitempty"`

	listener instance.Listener
}

func (k *KubeProxy) String() string {
	if k.Mode == "" {
		return fmt.Sprintf("kube-proxy is running in this network namespace (at %s)", k.Address)
	}
	return fmt.Sprintf("kube-proxy is running in this network namespace (in %s mode, at %s)", k.Mode, k.Address)
}

// Alive reports whether k still listens. It need not answer: a kube-proxy that
// is short of CPU has not gone.
func (k *KubeProxy) Alive() bool {
	listeners, err := instance.Listeners()
	return err != nil || slices.Contains(listeners, k.listener)
}

// FindKubeProxy returns a live kube-proxy, or nil. It sends HTTP requests to whatever listens on kube-proxy's
// default ports or on the given ones, at any address. It asks no other port, so that other programs get no stray
// requests. Another nftproxy answers just as kube-proxy does, so the caller must rule that out first.
func FindKubeProxy(ctx context.Context, ports ...uint16) (*KubeProxy, error) {
	listeners, listErr := instance.Listeners()
	own, ownErr := instance.OwnSockets()
	if err := errors.Join(listErr, ownErr); err != nil {
		return nil, fmt.Errorf("look for a running kube-proxy: %w", err)
	}
	others := slices.DeleteFunc(listeners, func(l instance.Listener) bool { return slices.Contains(own, l.Inode) })
	return findAmong(ctx, others, ports), ctx.Err()
}

func findAmong(ctx context.Context, listeners []instance.Listener, ports []uint16) (found *KubeProxy) {
	ports = append([]uint16{defaultMetricsPort, defaultHealthPort}, ports...)
	for _, l := range listeners {
		if !slices.Contains(ports, l.Addr.Port()) {
			continue
		}
		switch mode, ok := identify(ctx, l); {
		case mode != "":
			return &KubeProxy{Address: l.Addr, Mode: mode, listener: l}
		case ok:
			found = &KubeProxy{Address: l.Addr, listener: l}
		}
	}
	return found
}

// AnswersAsProxy reports whether l answers as a Service proxy's health or
// metrics port does. Ask it only of ports meant for those.
func AnswersAsProxy(ctx context.Context, l instance.Listener) bool {
	_, ok := identify(ctx, l)
	return ok
}

// AnswersAsServiceHealth is [AnswersAsProxy] for a healthCheckNodePort.
func AnswersAsServiceHealth(ctx context.Context, l instance.Listener) bool {
	header, _ := ask(ctx, l, "/healthz")
	return header.Get("X-Load-Balancing-Endpoint-Weight") != ""
}

// identify recognises either of kube-proxy's servers. Only the metrics server
// tells the mode.
func identify(ctx context.Context, l instance.Listener) (mode string, ok bool) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	_, body := ask(ctx, l, "/proxyMode")
	if slices.Contains([]string{"iptables", "ipvs", "nftables"}, string(body)) {
		return string(body), true
	}
	var health struct{ LastUpdated, CurrentTime string }
	_, body = ask(ctx, l, "/healthz")
	return "", json.Unmarshal(body, &health) == nil && health.LastUpdated != "" && health.CurrentTime != ""
}

// ask returns nothing if l gives no answer. Anyone can listen on a port and
// answer as kube-proxy does, so only a trusted user's listener is asked.
func ask(ctx context.Context, l instance.Listener, path string) (http.Header, []byte) {
	if !l.Trusted() {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	// A bare transport follows no redirect and uses no HTTP proxy.
	transport := &http.Transport{DisableKeepAlives: true, MaxResponseHeaderBytes: maxAnswer}
	for _, addr := range localAddresses(l.Addr.Addr()) {
		url := "http://" + netip.AddrPortFrom(addr, l.Addr.Port()).String() + path
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil) // the URL is well formed
		request.Header.Set("User-Agent", "nftproxy")
		response, err := transport.RoundTrip(request)
		if err != nil {
			continue
		}
		body, _ := io.ReadAll(io.LimitReader(response.Body, maxAnswer)) // a part of an answer matches nothing
		response.Body.Close()
		return response.Header, body
	}
	return nil, nil
}

// localAddresses returns where this host can reach a listener.
func localAddresses(bound netip.Addr) []netip.Addr {
	switch bound {
	case netip.IPv4Unspecified():
		return []netip.Addr{model.Localhost[model.IPv4]}
	case netip.IPv6Unspecified(): // also how Go listens when IPv6 is switched off
		return []netip.Addr{model.Localhost[model.IPv6], model.Localhost[model.IPv4]}
	}
	return []netip.Addr{bound}
}
