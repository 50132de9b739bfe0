package convert

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// noClusterIP is the reason for ignoring a Service without a ClusterIP, which only a manifest can have.
const noClusterIP = "spec.clusterIP is empty: without an API server to allocate one, the manifest must give it"

const maxAffinitySeconds = 86400

// service is a Service that is being converted.
type service struct{ *model.Service }

// Service converts a Service. Unset fields get the API server's defaults.
func Service(in *v1.Service) *model.Service {
	s := service{&model.Service{Name: nameOf(&in.ObjectMeta), UID: string(in.UID)}}
	if !in.CreationTimestamp.IsZero() {
		s.Created = in.CreationTimestamp.Unix()
	}
	spec := &in.Spec
	s.Ignored = s.setClusterIPs(spec)
	if proxy, ok := in.Labels[model.ProxyNameLabel]; ok {
		s.Ignored = fmt.Sprintf("metadata.labels has %s=%q, which leaves it to another proxy", model.ProxyNameLabel, proxy)
	}
	if s.Ignored != "" {
		return s.Service
	}

	oneOf(s, "spec.type", spec.Type, v1.ServiceTypeClusterIP, v1.ServiceTypeNodePort, v1.ServiceTypeLoadBalancer)
	s.setPorts(spec)
	for _, text := range spec.ExternalIPs {
		s.addAddr(&s.ExternalIPs, "spec.externalIPs", text)
	}
	s.setLoadBalancer(in)
	s.setPolicies(spec)
	s.setAffinity(spec)
	annotateService(s.Service, in.Annotations)
	return s.Service
}

// setClusterIPs parses the ClusterIPs. It returns why the Service cannot be proxied, or "" if it can.
func (s service) setClusterIPs(spec *v1.ServiceSpec) (ignored string) {
	field, texts := "spec.clusterIPs", spec.ClusterIPs
	if len(texts) == 0 {
		field, texts = "spec.clusterIP", []string{spec.ClusterIP}
	}
	switch first := cmp.Or(spec.ClusterIP, texts[0]); {
	case spec.Type == v1.ServiceTypeExternalName:
		return "spec.type is ExternalName, which only DNS serves"
	case first == v1.ClusterIPNone:
		return "spec.clusterIP is None: the Service is headless, and only DNS serves it"
	case first == "":
		return noClusterIP
	case first != texts[0]:
		return fmt.Sprintf("spec.clusterIP is %.64q, but spec.clusterIPs starts with %.64q", first, texts[0])
	}
	addrs := make([]netip.Addr, len(texts))
	for i, text := range texts {
		a, ok := model.ParseAddr(text)
		if !ok {
			return fmt.Sprintf("%s: %.64q is not an IP address", field, text)
		}
		if hasFamily(addrs[:i], model.FamilyOf(a)) {
			return fmt.Sprintf("%s has more than one %s address", field, model.FamilyOf(a))
		}
		addrs[i] = a
	}
	s.ClusterIPs = addrs
	return ""
}

func hasFamily(addrs []netip.Addr, family model.Family) bool {
	return slices.ContainsFunc(addrs, func(a netip.Addr) bool { return model.FamilyOf(a) == family })
}

func (s service) setPorts(spec *v1.ServiceSpec) {
	if len(spec.Ports) == 0 {
		s.invalid("spec.ports is empty, so there is nothing to serve")
	}
	s.Ports = make([]model.ServicePort, 0, len(spec.Ports))
	names, numbers := map[string]bool{}, map[model.ServicePort]bool{}
	for i, in := range spec.Ports {
		protocol, known := parseProtocol(in.Protocol)
		number := model.ServicePort{Protocol: protocol, Port: uint16(in.Port)}
		switch {
		case !known:
			s.invalid("spec.ports[%d].protocol: %.64q is not TCP, UDP or SCTP, so the port is not served", i, in.Protocol)
		case !isPort(in.Port):
			s.invalid("spec.ports[%d].port: %d is not from 1 to 65535, so the port is not served", i, in.Port)
		case names[in.Name]:
			s.invalid("spec.ports[%d].name: an earlier port is also named %.64q, so this one is not served", i, in.Name)
		case numbers[number]:
			s.invalid("spec.ports[%d].port: an earlier port is also %d/%s, so this one is not served", i, in.Port, protocol)
		default:
			names[in.Name], numbers[number] = true, true
			s.Ports = append(s.Ports, model.ServicePort{
				Name: intern(in.Name), Protocol: protocol, Port: number.Port, NodePort: s.nodePort(spec, i),
			})
		}
	}
}

func (s service) nodePort(spec *v1.ServiceSpec, i int) uint16 {
	n := spec.Ports[i].NodePort
	if isPort(n) {
		return uint16(n)
	}
	if n != 0 || spec.Type == v1.ServiceTypeNodePort {
		s.invalid("spec.ports[%d].nodePort is not a number from 1 to 65535, so the port has no NodePort", i)
	}
	return 0
}

func (s service) addAddr(to *[]netip.Addr, field, text string) {
	if a, ok := model.ParseAddr(text); ok {
		*to = append(*to, a)
	} else {
		s.invalid("%s: %.64q is not an IP address, and gets no rules", field, text)
	}
}

func (s service) setLoadBalancer(in *v1.Service) {
	for _, ingress := range in.Status.LoadBalancer.Ingress {
		if ingress.IP == "" {
			continue
		}
		to := &s.LoadBalancerIPs
		mode := oneOf(s, "status.loadBalancer.ingress[].ipMode", ptr.Deref(ingress.IPMode, ""),
			v1.LoadBalancerIPModeVIP, v1.LoadBalancerIPModeProxy)
		if mode == v1.LoadBalancerIPModeProxy {
			to = &s.ProxyModeIPs
		}
		s.addAddr(to, "status.loadBalancer.ingress[].ip", ingress.IP)
	}
	s.Restricted = len(in.Spec.LoadBalancerSourceRanges) > 0
	for _, text := range in.Spec.LoadBalancerSourceRanges {
		if p, ok := model.ParsePrefix(text); ok {
			s.SourceRanges = append(s.SourceRanges, p)
		} else {
			s.invalid("spec.loadBalancerSourceRanges: %.64q is not a CIDR, and admits nobody", text)
		}
	}
}

func (s service) setPolicies(spec *v1.ServiceSpec) {
	s.InternalLocal = oneOf(s, "spec.internalTrafficPolicy", ptr.Deref(spec.InternalTrafficPolicy, ""),
		v1.ServiceInternalTrafficPolicyCluster, v1.ServiceInternalTrafficPolicyLocal) == v1.ServiceInternalTrafficPolicyLocal
	s.ExternalLocal = oneOf(s, "spec.externalTrafficPolicy", spec.ExternalTrafficPolicy,
		v1.ServiceExternalTrafficPolicyCluster, v1.ServiceExternalTrafficPolicyLocal) == v1.ServiceExternalTrafficPolicyLocal

	switch port := spec.HealthCheckNodePort; {
	case port == 0 || !s.ExternalLocal || spec.Type != v1.ServiceTypeLoadBalancer:
	case isPort(port):
		s.HealthCheckNodePort = uint16(port)
	default:
		s.invalid("spec.healthCheckNodePort: %d is not from 1 to 65535, so no health check is served", port)
	}
}

func (s service) setAffinity(spec *v1.ServiceSpec) {
	kind := oneOf(s, "spec.sessionAffinity", spec.SessionAffinity, v1.ServiceAffinityNone, v1.ServiceAffinityClientIP)
	if kind == v1.ServiceAffinityNone {
		return
	}
	seconds := v1.DefaultClientIPServiceAffinitySeconds
	if c := spec.SessionAffinityConfig; c != nil && c.ClientIP != nil && c.ClientIP.TimeoutSeconds != nil {
		if given := *c.ClientIP.TimeoutSeconds; 0 < given && given <= maxAffinitySeconds {
			seconds = given
		} else {
			s.invalid("spec.sessionAffinityConfig.clientIP.timeoutSeconds: %d is not from 1 to %d, so %d applies",
				given, maxAffinitySeconds, seconds)
		}
	}
	s.Affinity = time.Duration(seconds) * time.Second
}

// oneOf returns value if it is allowed, or else the first allowed value, which
// must be the API's default.
func oneOf[T ~string](s service, field string, value T, allowed ...T) T {
	if slices.Contains(allowed, value) {
		return value
	}
	if value != "" {
		s.invalid("%s: %.64q is not one of %v, so %s applies", field, value, slices.Clone(allowed), allowed[0])
	}
	return allowed[0]
}

func (s service) invalid(format string, args ...any) {
	s.Problems = append(s.Problems, model.Problem{Reason: model.ReasonInvalidValue, Message: fmt.Sprintf(format, args...)})
}
