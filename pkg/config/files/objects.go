package files

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"regexp"
	"slices"
	"strings"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kjson "sigs.k8s.io/json"

	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// key identifies an object.
type key struct {
	kind string
	name model.Name
}

func (k key) String() string {
	return fmt.Sprintf("%s %.200q", k.kind, strings.TrimPrefix(k.name.String(), "/"))
}

// content is a converted object.
type content struct {
	config.Object
	infos map[netip.Addr]model.EndpointInfo // of a slice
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
	resource   model.Resource
	versions   []string // with their group; the first is the current one
	namespaced bool
	// convert returns warnings about what it leaves out.
	convert func(raw []byte, name model.Name) (content, []string, error)
}

var validName = regexp.MustCompile(`^[a-z0-9.-]+$`)

const (
	nodeKind      = "Node"
	endpointsKind = "Endpoints"
)

var kinds = []kind{
	{"Service", model.Services, []string{"v1"}, true, convertService},
	{"EndpointSlice", model.EndpointSlices, []string{"discovery.k8s.io/v1"}, true, convertSlice},
	{nodeKind, model.Nodes, []string{"v1"}, false, convertNode},
	{"ServiceCIDR", model.ServiceCIDRs, []string{"networking.k8s.io/v1", "networking.k8s.io/v1beta1"}, false, convertServiceCIDR},
	// Endpoints objects are not used. They are recorded only for warnOfEndpoints.
	{endpointsKind, "", []string{"v1"}, true, func([]byte, model.Name) (content, []string, error) { return content{}, nil, nil }},
}

type typeMeta = metav1.TypeMeta

// decodeValue reads an object or a list. Items of a typed list inherit its type.
func (f *file) decodeValue(at place, raw json.RawMessage, inherited typeMeta) error {
	switch raw[0] {
	case 'n': // null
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
	} else if err == nil && isMisspelled(head.typeMeta) {
		f.warn(at, "Kubernetes has no kind %.64q in apiVersion %s, so the object is not read", head.Kind, head.APIVersion)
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

// maxItemPath limits the length of a path such as items[0].items[3], and so how deeply lists may nest. Each level
// parses all that it contains again.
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

// kindOf returns nil for a kind that a proxy does not read. One of our kinds in the wrong case or with the wrong
// apiVersion is an error, because skipping it would silently drop a Service.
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

// otherCoreKinds are the kinds of apiVersion v1 that a proxy does not read.
var otherCoreKinds = []string{
	"Binding", "ComponentStatus", "ConfigMap", "Event", "LimitRange", "List", "Namespace", "PersistentVolume", "PersistentVolumeClaim",
	"Pod", "PodTemplate", "ReplicationController", "ResourceQuota", "Secret", "ServiceAccount",
}

// isMisspelled is asked about a kind that we do not read. It reports whether Kubernetes has no such kind either,
// which we know only for the core and discovery groups.
func isMisspelled(t typeMeta) bool {
	return t.APIVersion == "v1" && !slices.Contains(otherCoreKinds, t.Kind) ||
		t.APIVersion == discoveryv1.SchemeGroupVersion.String()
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
	if !validName.MatchString(id.name.Namespace + id.name.Name) {
		warnings = append(warnings, "the name or namespace has characters that Kubernetes refuses, and is used as it is")
	}
	for _, w := range warnings {
		f.warn(at, "%s: %s", id, w)
	}
	c.Resource, c.Name = k.resource, id.name
	f.objects = append(f.objects, object{id, c, at})
	return nil
}
