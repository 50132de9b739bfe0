package files

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kjson "sigs.k8s.io/json"

	"github.com/nftproxy/nftproxy/pkg/config/model"
)

// key identifies an object.
type key struct {
	kind string
	name model.Name
}

func (k key) String() string {
	return fmt.Sprintf("%s %.200q", k.kind, strings.TrimPrefix(k.name.String(), "/"))
}

// content is a converted object. The field for its kind is set.
type content struct {
	service *model.Service
	slice   *model.EndpointSlice
	node    *model.Node
	ranges  []netip.Prefix // of a ServiceCIDR
}

type object struct {
	key
	content
	at place
}

func (o *object) equal(other *object) bool {
	return o == other || other != nil && reflect.DeepEqual(o.content, other.content)
}

// kind is a kind of object that the proxy reads.
type kind struct {
	name       string
	versions   []string // with their group; the first is the current one
	namespaced bool
	// convert returns warnings about what it leaves out.
	convert func(raw []byte, name model.Name) (content, []string, error)
}

const endpointsKind = "Endpoints"

var kinds = []kind{
	{"Service", []string{"v1"}, true, convertService},
	{"EndpointSlice", []string{"discovery.k8s.io/v1"}, true, convertSlice},
	{"Node", []string{"v1"}, false, convertNode},
	{"ServiceCIDR", []string{"networking.k8s.io/v1", "networking.k8s.io/v1beta1"}, false, convertServiceCIDR},
	// Only noted, for the warning that it is no EndpointSlice.
	{endpointsKind, []string{"v1"}, true, func([]byte, model.Name) (content, []string, error) { return content{}, nil, nil }},
}

type typeMeta = metav1.TypeMeta

// decodeValue reads an object or a list. Items of a typed list inherit its type.
func (f *file) decodeValue(at place, raw json.RawMessage, inherited typeMeta) error {
	switch raw[0] {
	case 'n': // null: a document of comments only
		return nil
	case '[':
		return f.decodeItems(at, "", raw, inherited)
	case '{':
	default:
		return fmt.Errorf("%s: not a Kubernetes object: %.60s", at, raw)
	}

	var head struct {
		typeMeta `json:",inline"`
		Metadata json.RawMessage `json:"metadata"`
		Items    json.RawMessage `json:"items"`
	}
	head.typeMeta = inherited
	if err := kjson.UnmarshalCaseSensitivePreserveInts(raw, &head); err != nil {
		return fmt.Errorf("%s: %w", at, typeError(err))
	}
	if itemKind, ok := strings.CutSuffix(head.Kind, "List"); ok && head.Items != nil {
		return f.decodeList(at, typeMeta{Kind: itemKind, APIVersion: head.APIVersion}, head.Items)
	}
	k, err := kindOf(head.typeMeta, head.Items != nil)
	if err == nil && k != nil {
		err = f.decodeObject(at, k, head.Metadata, raw)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", at, err)
	}
	return nil
}

// decodeList reads a List or, if item has a kind, a typed list such as ServiceList.
func (f *file) decodeList(at place, item typeMeta, items json.RawMessage) error {
	if item.Kind == "" {
		item = typeMeta{}
	} else if k, err := kindOf(item, false); k == nil && err == nil {
		return nil
	}
	return f.decodeItems(at, "items", items, item)
}

// maxItemPath bounds the depth of lists in lists, each of which is parsed anew.
const maxItemPath = 100

func (f *file) decodeItems(list place, field string, raw json.RawMessage, inherited typeMeta) error {
	var items []json.RawMessage
	if err := json.Unmarshal(raw, &items); err != nil {
		return fmt.Errorf("%s: %s is not a list", list, field)
	}
	if len(list.item) > maxItemPath {
		return fmt.Errorf("%s: lists are nested too deeply", list)
	}
	for i, item := range items {
		at := list
		at.item = strings.TrimPrefix(fmt.Sprintf("%s.%s[%d]", list.item, field, i), ".")
		if err := f.decodeValue(at, item, inherited); err != nil {
			return err
		}
	}
	return nil
}

// kindOf returns nil for a kind that is of no concern to a proxy. A near miss is
// an error, as passing over it would drop a Service without a word.
func kindOf(t typeMeta, hasItems bool) (*kind, error) {
	if t.Kind == "" {
		return nil, errors.New("the object has no kind")
	}
	if hasItems && strings.EqualFold(t.Kind, "List") {
		return nil, fmt.Errorf("kind %q must be spelled List", t.Kind)
	}
	i := slices.IndexFunc(kinds, func(k kind) bool { return strings.EqualFold(k.name, strings.TrimSpace(t.Kind)) })
	if i < 0 {
		return nil, nil
	}
	switch k, group := &kinds[i], strings.Split(t.APIVersion, "/")[0]; {
	case strings.Contains(group, ".") && !strings.HasSuffix(group, ".k8s.io"): // such as Knative's Service
		return nil, nil
	case t.Kind != k.name:
		return nil, fmt.Errorf("kind %q must be spelled %s", t.Kind, k.name)
	case t.APIVersion != "" && !slices.Contains(k.versions, t.APIVersion):
		return nil, fmt.Errorf("kind %s needs apiVersion %s, not %.64q", k.name, k.versions[0], t.APIVersion)
	default:
		return k, nil
	}
}

func (f *file) decodeObject(at place, k *kind, metadata, raw json.RawMessage) error {
	var meta struct {
		Name      string `json:"name"`
		Namespace string `json:"namespace"`
	}
	if metadata != nil {
		if err := kjson.UnmarshalCaseSensitivePreserveInts(metadata, &meta); err != nil {
			return fmt.Errorf("%s: metadata: %w", k.name, typeError(err))
		}
	}
	if meta.Name == "" {
		return fmt.Errorf("the %s has no metadata.name", k.name)
	}
	id := key{k.name, model.Name{Name: meta.Name}}
	if k.namespaced {
		id.name.Namespace = cmp.Or(meta.Namespace, metav1.NamespaceDefault)
	}
	c, warnings, err := k.convert(raw, id.name)
	if err != nil {
		return fmt.Errorf("%s: %w", id, typeError(err))
	}
	for _, w := range warnings {
		f.warnings = append(f.warnings, fmt.Sprintf("%s: %s: %s", at, id, w))
	}
	f.objects = append(f.objects, object{id, c, at})
	return nil
}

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
	s := model.NewService(in)
	_, delegated := in.Labels[model.ProxyNameLabel]
	onPurpose := delegated || in.Spec.Type == v1.ServiceTypeExternalName ||
		in.Spec.ClusterIP == v1.ClusterIPNone || slices.Contains(in.Spec.ClusterIPs, v1.ClusterIPNone)
	if s.Ignored != "" && !onPurpose {
		warnings = append(warnings, "not served, because "+s.Ignored)
	}
	for _, p := range s.Problems {
		warnings = append(warnings, p.Message)
	}
	return content{service: s}, warnings, err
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
	s, leftOut := model.CheckEndpointSlice(in)
	if in.AddressType != discoveryv1.AddressTypeFQDN {
		warnings = append(warnings, leftOut...)
	}
	for i, e := range in.Endpoints {
		if len(e.Addresses) > 1 {
			warnings = append(warnings, fmt.Sprintf("endpoints[%d].addresses: only the first is used; give each pod an endpoint of its own", i))
		}
	}
	return content{slice: s}, warnings, err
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
		if _, ok := model.ParseAddr(address.Address); !ok && (address.Type == v1.NodeInternalIP || address.Type == v1.NodeExternalIP) {
			warnings = append(warnings, fmt.Sprintf("status.addresses[%d]: %.64q is not an IP address, and is not used", i, address.Address))
		}
	}
	warnings = append(warnings, badCIDRs("spec.podCIDRs", in.Spec.PodCIDRs...)...)
	warnings = append(warnings, badCIDRs("spec.podCIDR", in.Spec.PodCIDR)...)
	return content{node: model.NewNode(in)}, warnings, err
}

func convertServiceCIDR(raw []byte, _ model.Name) (content, []string, error) {
	in, warnings, err := unmarshal[networkingv1.ServiceCIDR](raw)
	return content{ranges: model.ParsePrefixes(in.Spec.CIDRs)}, append(warnings, badCIDRs("spec.cidrs", in.Spec.CIDRs...)...), err
}

func badCIDRs(field string, texts ...string) (warnings []string) {
	for _, text := range texts {
		if _, ok := model.ParsePrefix(text); !ok && text != "" {
			warnings = append(warnings, fmt.Sprintf("%s: %.64q is not a CIDR, and is not used", field, text))
		}
	}
	return warnings
}

// typeError words a value of the wrong type without Go's names for things.
func typeError(err error) error {
	wrong, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return err
	}
	want := "a mapping"
	switch wrong.Type.Kind() {
	case reflect.String:
		want = "a string (put it in quotes)"
	case reflect.Int32, reflect.Int64:
		want = "a whole number in range, without quotes"
	case reflect.Bool:
		want = "true or false, without quotes"
	case reflect.Slice:
		want = "a list"
	}
	return fmt.Errorf("%s: found %s, but it must be %s", cmp.Or(wrong.Field, "the value"), wrong.Value, want)
}
