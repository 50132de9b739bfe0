package options

import (
	"math"
	"mime"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

func conntrack(c v1alpha1.KubeProxyConntrackConfiguration, r *report) Conntrack {
	return Conntrack{
		MaxPerCore:     int(notNegative("conntrack.maxPerCore", *c.MaxPerCore, r)),
		Min:            int(notNegative("conntrack.min", *c.Min, r)),
		TCPEstablished: notNegative("conntrack.tcpEstablishedTimeout", c.TCPEstablishedTimeout.Duration, r),
		TCPCloseWait:   notNegative("conntrack.tcpCloseWaitTimeout", c.TCPCloseWaitTimeout.Duration, r),
		UDP:            notNegative("conntrack.udpTimeout", c.UDPTimeout.Duration, r),
		UDPStream:      notNegative("conntrack.udpStreamTimeout", c.UDPStreamTimeout.Duration, r),
		TCPBeLiberal:   c.TCPBeLiberal,
	}
}

func (f *Flags) client(cfg *v1alpha1.KubeProxyConfiguration, r *report) Client {
	c := cfg.ClientConnection
	// Only these can carry a watch. A parse error leaves mediaType empty.
	mediaType, _, _ := mime.ParseMediaType(c.ContentType)
	watchable := []string{runtime.ContentTypeProtobuf, runtime.ContentTypeJSON, runtime.ContentTypeCBOR}
	if !slices.Contains(watchable, mediaType) {
		r.invalid("clientConnection.contentType", "%q is not one of %q", c.ContentType, watchable)
	}
	if qps := float64(c.QPS); math.IsNaN(qps) || math.IsInf(qps, 0) {
		r.invalid("clientConnection.qps", "%v is not a finite number", qps)
	}
	return Client{
		Kubeconfig:         c.Kubeconfig,
		Master:             f.master,
		ContentType:        c.ContentType,
		AcceptContentTypes: c.AcceptContentTypes,
		QPS:                c.QPS,
		Burst:              int(notNegative("clientConnection.burst", c.Burst, r)),
	}
}

// listenAddress parses *text, and rewrites it as IP:port for /configz. port is used if the text has none. A port of
// zero disables the server, whatever the text says.
func listenAddress(path string, text *string, port int32, r *report) netip.AddrPort {
	if port == 0 {
		*text = ""
		return netip.AddrPort{}
	}
	host, portText, err := net.SplitHostPort(*text)
	if err != nil {
		host, portText = strings.Trim(*text, "[]"), strconv.Itoa(int(port))
	}
	addr, ok := parseAddr(host)
	if !ok {
		r.invalid(path, "%q is not an IP address or IP:port", *text)
		return netip.AddrPort{}
	}
	number, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || number == 0 {
		r.invalid(path, "port %q is not between 1 and 65535", portText)
		return netip.AddrPort{}
	}
	address := netip.AddrPortFrom(addr, uint16(number))
	*text = address.String()
	return address
}

func excludedCIDRs(cfg *v1alpha1.KubeProxyConfiguration, r *report) []netip.Prefix {
	var cidrs []netip.Prefix
	for _, text := range cfg.IPVS.ExcludeCIDRs {
		switch cidr, ok := model.ParsePrefix(text); {
		case ok:
			cidrs = append(cidrs, cidr)
		case Mode(cfg.Mode) == ModeIPVS:
			r.invalid("ipvs.excludeCIDRs", "%q is not a CIDR", text)
		default:
			// Outside ipvs mode kube-proxy starts despite a bad entry, so nftproxy must too.
			r.warn("ipvs.excludeCIDRs entry %q is not a CIDR, and is ignored", text)
		}
	}
	return cidrs
}

// parseAddr also accepts the legacy spellings that Kubernetes does, such as leading zeros in an IPv4 address.
func parseAddr(text string) (netip.Addr, bool) { return model.ParseAddr(strings.TrimSpace(text)) }

func oneOf[T ~string](path string, value T, r *report, allowed ...T) T {
	if !slices.Contains(allowed, value) {
		r.invalid(path, "%q is not one of %q", value, allowed)
	}
	return value
}

func within(path string, value, least, most int32, r *report) int {
	if value < least || value > most {
		r.invalid(path, "%d is not between %d and %d", value, least, most)
	}
	return int(value)
}

func notNegative[T int32 | time.Duration](path string, value T, r *report) T {
	if value < 0 {
		r.invalid(path, "%v is negative", value)
	}
	return value
}

func positive(path string, value metav1.Duration, r *report) time.Duration {
	if value.Duration <= 0 {
		r.invalid(path, "%s is not above zero", value.Duration)
	}
	return value.Duration
}
