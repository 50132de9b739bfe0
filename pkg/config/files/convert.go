package files

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	kjson "sigs.k8s.io/json"

	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/config/internal/yamljson"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// unmarshal decodes as the API server does. An unknown field is only a warning,
// because a dump of a newer cluster has some.
func unmarshal[T any](raw []byte) (into *T, warnings []string, err error) {
	into = new(T)
	strict, err := kjson.UnmarshalStrict(raw, into)
	for _, e := range strict {
		warnings = append(warnings, e.Error())
	}
	return into, warnings, err
}

func convertService(raw []byte, name model.Name) (content, []string, error) {
	in, warnings, err := unmarshal[v1.Service](raw)
	in.Namespace = name.Namespace
	s := convert.Service(in)
	_, delegated := in.Labels[model.ProxyNameLabel]
	onPurpose := delegated || in.Spec.Type == v1.ServiceTypeExternalName ||
		in.Spec.ClusterIP == v1.ClusterIPNone || slices.Contains(in.Spec.ClusterIPs, v1.ClusterIPNone)
	if s.Ignored != "" && !onPurpose {
		warnings = append(warnings, "not served, because "+s.Ignored)
	}
	for _, p := range s.Problems {
		warnings = append(warnings, p.Message)
	}
	return content{Object: config.Object{Service: s}}, warnings, err
}

func convertSlice(raw []byte, name model.Name) (content, []string, error) {
	in, warnings, err := unmarshal[discoveryv1.EndpointSlice](raw)
	in.Namespace = name.Namespace
	for i := range in.Ports {
		in.Ports[i].Name = cmp.Or(in.Ports[i].Name, new(""))
	}
	if in.AddressType == "" {
		in.AddressType = discoveryv1.AddressType(firstFamily(in.Endpoints).String())
	}
	s, leftOut := convert.EndpointSlice(in)
	if in.AddressType != discoveryv1.AddressTypeFQDN {
		warnings = append(warnings, leftOut...)
	}
	for _, p := range s.Problems {
		warnings = append(warnings, p.Message)
	}
	for i, e := range in.Endpoints {
		if len(e.Addresses) > 1 {
			warnings = append(warnings,
				fmt.Sprintf("endpoints[%d].addresses: only the first is used; give each pod an endpoint of its own", i))
		}
	}
	return content{config.Object{Slice: s}, convert.DescribeEndpoints(in)}, warnings, err
}

func firstFamily(endpoints []discoveryv1.Endpoint) model.Family {
	for _, e := range endpoints {
		for _, text := range e.Addresses {
			if a, ok := model.ParseAddr(text); ok {
				return model.FamilyOf(a)
			}
		}
	}
	return model.IPv4
}

func convertNode(raw []byte, _ model.Name) (content, []string, error) {
	in, warnings, err := unmarshal[v1.Node](raw)
	for i, address := range in.Status.Addresses {
		isIP := address.Type == v1.NodeInternalIP || address.Type == v1.NodeExternalIP
		if _, ok := model.ParseAddr(address.Address); isIP && !ok {
			warnings = append(warnings, fmt.Sprintf("status.addresses[%d]: %.64q is not an IP address, and is not used",
				i, address.Address))
		}
	}
	warnings = append(warnings, badCIDRs("spec.podCIDRs", in.Spec.PodCIDRs...)...)
	warnings = append(warnings, badCIDRs("spec.podCIDR", in.Spec.PodCIDR)...)
	return content{Object: config.Object{Node: convert.Node(in)}}, warnings, err
}

func convertServiceCIDR(raw []byte, _ model.Name) (content, []string, error) {
	in, warnings, err := unmarshal[networkingv1.ServiceCIDR](raw)
	warnings = append(warnings, badCIDRs("spec.cidrs", in.Spec.CIDRs...)...)
	return content{Object: config.Object{Ranges: model.ParsePrefixes(in.Spec.CIDRs)}}, warnings, err
}

func badCIDRs(field string, texts ...string) (warnings []string) {
	for _, text := range texts {
		if _, ok := model.ParsePrefix(text); !ok && text != "" {
			warnings = append(warnings, fmt.Sprintf("%s: %.64q is not a CIDR, and is not used", field, text))
		}
	}
	return warnings
}

// typeError rewords an error of the JSON decoder for the author of a manifest, without Go's type names.
func typeError(err error) error {
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s: found %s, but it %s", cmp.Or(wrong.Field, "the value"), wrong.Value, yamljson.Expectation(err))
	}
	return errors.New(yamljson.Expectation(err))
}
