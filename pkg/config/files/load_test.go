package files

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/recorder"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func write(t testing.TB, path, content string) {
	t.Helper()
	lab.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	lab.Must(t, os.WriteFile(path, []byte(content), 0o644))
}

// service returns a document of four lines.
func service(name string, port int) string {
	return fmt.Sprintf("kind: Service\nmetadata: {name: %s}\nspec: {clusterIP: 10.96.0.1, ports: [{port: %d}]}\n---\n", name, port)
}

func loadText(t *testing.T, content string) (*Snapshot, error) {
	t.Chdir(t.TempDir())
	write(t, "a.yaml", content)
	return Load([]string{"a.yaml"})
}

func stateOf(s *Snapshot) recorder.State {
	h := recorder.New()
	s.Deliver(h, "node-1")
	return h.State()
}

var shop = recorder.State{
	Services: map[model.Name]*model.Service{{Namespace: "default", Name: "web"}: {
		Name:       model.Name{Namespace: "default", Name: "web"},
		Ports:      []model.ServicePort{{Protocol: model.TCP, Port: 80}},
		ClusterIPs: []netip.Addr{netip.MustParseAddr("10.96.0.10")},
		Affinity:   3 * time.Hour,
	}},
	Slices: map[model.Name]*model.EndpointSlice{{Namespace: "default", Name: "web-1"}: {
		Name: model.Name{Namespace: "default", Name: "web-1"}, Service: "web",
		Ports: []model.SlicePort{{Protocol: model.TCP, Port: 8080}},
		Endpoints: []model.Endpoint{
			{Addr: netip.MustParseAddr("10.244.1.2"), Ready: true, Serving: true},
			{Addr: netip.MustParseAddr("10.244.1.3"), Serving: true},
		},
	}},
	Node:   &model.Node{Name: "node-1", PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")}},
	Ranges: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/12")},
}

func TestEveryFormGivesTheSameObjects(t *testing.T) {
	plain := string(must(os.ReadFile("testdata/shop.yaml")))
	var objects []string
	for document := range strings.SplitSeq(plain, "---\n") {
		objects = append(objects, string(must(yaml.YAMLToJSON([]byte(document)))))
	}
	array := "[" + strings.Join(objects, ",\n") + "]"
	list := `{"apiVersion": "v1", "items": ` + array + `, "kind": "List", "metadata": {"resourceVersion": ""}}`
	untyped := strings.NewReplacer(`"apiVersion":"v1",`, "", `"kind":"Service",`, "").Replace(objects[0])

	for name, content := range map[string]string{
		"plain":               plain,
		"CRLF":                strings.ReplaceAll(plain, "\n", "\r\n"),
		"CR":                  strings.ReplaceAll(plain, "\n", "\r"),
		"BOM":                 "\ufeff" + plain,
		"Latin-1":             strings.ReplaceAll(plain, "é", "\xe9"),
		"UTF-16":              must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)),
		"empty documents":     "---\n---\n# nothing\n--- # a comment\n" + plain + "...\n---\n",
		"directive":           "%YAML 1.1\n---\n" + plain,
		"twice":               plain + "---\n" + plain,
		"merge":               strings.Replace(plain, "- port: 80\n", "- <<: {port: 1}\n      port: 80\n", 1),
		"JSON List":           list,
		"YAML List":           string(must(yaml.JSONToYAML([]byte(list)))),
		"List in a List":      `{"kind": "List", "items": [` + list + `, {"kind": "List", "items": null}]}`,
		"array":               array,
		"JSON in a row":       strings.Join(objects, "\n"),
		"JSON documents":      "---\n" + strings.Join(objects, "\n---\n"),
		"JSON with a comment": strings.Join(objects, " # a comment\n---\n"),
		"typed list":          `{"apiVersion": "v1", "kind": "ServiceList", "items": [` + untyped + "]}" + strings.Join(objects[1:], ""),
		"other Nodes":         plain + "---\n{kind: Node, metadata: {name: node-2}}",
		"Endpoints beside":    plain + "---\n{kind: Endpoints, metadata: {name: web}}",
		"Knative":             plain + "---\n{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {name: web}}",
		"foreign List kind":   plain + "---\n{apiVersion: example.com/v1, kind: AllowList, items: [a, b]}",
	} {
		t.Run(name, func(t *testing.T) {
			s, err := loadText(t, content)
			lab.Must(t, err)
			if got := stateOf(s); !reflect.DeepEqual(got, shop) || len(s.Warnings) > 0 {
				t.Errorf("got %+v with warnings %q", got, s.Warnings)
			}
		})
	}
}

func TestErrorsNameThePlace(t *testing.T) {
	good := service("good", 80)
	for content, want := range map[string]string{
		good + "a: b\n\tc: d\n":             "a.yaml:6: not valid YAML: found a tab character",
		"---\n" + good + "a: b: c\n":        "a.yaml:6: not valid YAML: mapping values are not allowed",
		"\n{\"kind\": \"List\",\n\n]":       "a.yaml:4: not valid JSON: invalid character ']'",
		"{\"kind\": \"List\",\n\"items\":":  "a.yaml:2: not valid JSON: it is cut short",
		good + "hello":                      `a.yaml:5: not a Kubernetes object: "hello"`,
		good + "apiVersion: v1\nitems: []":  "a.yaml:5: the object has no kind",
		good + "kind: Service":              "a.yaml:5: the Service has no metadata.name",
		good + "  kind: Pod\nkind: Service": "a.yaml:5: not valid YAML: did not find expected <document start>",
		"{kind: Pod}\n{kind: Service}":      "a.yaml:1: not valid YAML: did not find expected <document start>",
		"a:\n\tb: c":                        "a.yaml:2: not valid YAML: found character that cannot start any token (line 2 has a tab",
		good + "a: &a " + strings.Repeat("x", 100_000) + "\nb: [" + strings.Repeat("*a,", 5000) + "]": "a.yaml:6: aliases such as *a add over 16 MiB",
		good + "a: *b": "a.yaml:5: not valid YAML: unknown anchor",
		"{kind: Node, metadata: {name: a, creationTimestamp: today}}": `a.yaml:1: Node "a": the timestamp "today" must be written like`,
		"kind: service":                                               `a.yaml:1: kind "service" must be spelled Service`,
		"{kind: list, items: []}":                                     `a.yaml:1: kind "list" must be spelled List`,
		"{kind: List, items: {}}":                                     "a.yaml:1: items is not a list",
		strings.Repeat("[", 99) + strings.Repeat("]", 99):             "lists are nested too deeply",
		"{kind: EndpointSlice, apiVersion: discovery.k8s.io/v1beta1}": "a.yaml:1: kind EndpointSlice needs apiVersion discovery.k8s.io/v1",
		"{kind: Node, metadata: {name: 1}}":                           "a.yaml:1: Node: metadata: name: found number, but it must be a string",
		strings.ReplaceAll(good+service("b", 80), "---\n", ""):        "a.yaml:1: the document holds more than one object",
		good + service("good", 81):                                    `a.yaml:5: Service "default/good" differs from the one at a.yaml:1`,
		good + `{kind: List, items: [{kind: Pod}, {kind: Service, metadata: {name: b}, spec: {ports: [{port: "80"}]}}]}`: `a.yaml:5: items[1]: Service "default/b": spec.ports.port: found string, but it must be a whole number`,
	} {
		if _, err := loadText(t, content); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%.200q\ngot  %v\nwant %s", content, err, want)
		}
	}
}

func TestWarningsSayWhatIsNotUsed(t *testing.T) {
	const slice = "kind: EndpointSlice\nmetadata: {name: a, labels: {kubernetes.io/service-name: a}}\n"
	for content, want := range map[string]string{
		"{kind: Service, metadata: {name: a}}":                          `a.yaml:1: Service "default/a": not served, because spec.clusterIP is empty`,
		"{kind: Service, metadata: {name: a}, spec: {clusterIP: None}}": "",
		service("a", 0):                                                      "spec.ports[0].port: 0 is not from 1 to 65535",
		"Status: {}\n" + service("a", 80):                                    `unknown field "Status"`,
		service("a", 80) + "spec: {}\n" + service("b", 80):                   `a.yaml:8: the key "spec" is repeated; the last value is used`,
		"{kind: EndpointSlice, metadata: {name: a}}":                         "lacks kubernetes.io/service-name",
		slice + "endpoints: [{addresses: [pod]}]":                            `endpoints[0].addresses: "pod" is not an IPv4 address`,
		slice + "endpoints: [{addresses: ['fd00::1', 'fd00::2']}]":           "endpoints[0].addresses: only the first is used",
		"{apiVersion: v1, kind: Servce}":                                     `a.yaml:1: Kubernetes has no kind "Servce" in apiVersion v1`,
		"{apiVersion: v1, kind: ConfigMap}":                                  "",
		service("'a '", 80):                                                  `Service "default/a ": the name or namespace has characters that Kubernetes refuses`,
		"\n":                                                                 "a.yaml: the file is empty",
		slice + "addressType: FQDN":                                          "",
		"{kind: Endpoints, metadata: {name: a}}":                             "write an EndpointSlice in its place",
		"{kind: Node, metadata: {name: a}, spec: {podCIDR: 10.0.0.0}}":       `spec.podCIDR: "10.0.0.0" is not a CIDR`,
		"{kind: ServiceCIDR, metadata: {name: a}, spec: {cidrs: [nothing]}}": `spec.cidrs: "nothing" is not a CIDR`,
	} {
		s, err := loadText(t, content)
		lab.Must(t, err)
		if len(s.Warnings) != min(len(want), 1) || !strings.Contains(strings.Join(s.Warnings, ""), want) {
			t.Errorf("%q\ngot  %q\nwant %s", content, s.Warnings, want)
		}
	}
}

func TestFolder(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "dir/a.yaml", service("a", 80))
	write(t, "dir/b.YML", service("b", 80))
	write(t, "manifest", service("c", 80))
	for _, name := range []string{"README.md", ".a.yaml.swp", "a.yaml~", ".#a.yaml", "#a.yaml#", "..data/a.yaml", "more/d.yaml"} {
		write(t, "dir/"+name, "not a manifest")
	}
	s, h := must(Load([]string{"dir", "dir/a.yaml", "manifest"})), recorder.New()
	s.Deliver(h, "node-1")
	h.Want(t, "service default/a (batch)", "service default/b (batch)", "service default/c (batch)", "synced services", "synced endpointslices", "synced nodes")
	if len(s.Warnings) != 1 || !strings.HasPrefix(s.Warnings[0], "dir/more: ") {
		t.Errorf("warnings %q, want one about dir/more", s.Warnings)
	}
}

func TestUnreadableFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "huge", "")
	lab.Must(t, os.Truncate("huge", maxFileSize+1))
	lab.Must(t, unix.Mkfifo("pipe", 0o600))
	for path, want := range map[string]string{
		"absent": "absent: no such file or directory",
		"huge":   "huge: 134217729 bytes is over the limit of 128 MiB for one file: split it into several",
		"pipe":   "pipe: not a regular file: save the manifests to one",
	} {
		if _, err := Load([]string{path}); err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// Bytes allocated stand for time, as they do not depend on the machine.
func TestMergesCostInProportion(t *testing.T) {
	cost := func(documents int) uint64 {
		var text strings.Builder
		for i := range documents {
			text.WriteString(strings.Replace(service(fmt.Sprint("s", i), 80), "{port:", "{<<: {port: 1}, port:", 1))
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		s, err := loadText(t, text.String())
		runtime.ReadMemStats(&after)
		if err != nil || len(s.objects) != documents || len(s.Warnings) > 0 {
			t.Fatalf("%d documents: %v", documents, err)
		}
		return after.TotalAlloc - before.TotalAlloc
	}
	if small, large := cost(700), cost(7000); large > 12*small {
		t.Errorf("700 documents allocate %d bytes, and 7,000 allocate %d", small, large)
	}
}

func TestNodesAndEndpointsAreDescribed(t *testing.T) {
	const slice = "kind: EndpointSlice\nmetadata: {name: %s, namespace: %s, labels: {kubernetes.io/service-name: %s}}\n" +
		"endpoints: [{addresses: [%s], nodeName: other, zone: z, targetRef: {kind: Pod, name: pod}}]\n---\n"
	s := must(loadText(t, fmt.Sprintf(slice, "a", "shop", "web", "10.0.0.1")+fmt.Sprintf(slice, "b", "shop", "web", "'fd00::1'")+
		fmt.Sprintf(slice, "c", "shop", "db", "10.0.0.2")+fmt.Sprintf(slice, "a", "else", "web", "10.0.0.3")+
		"{kind: Node, metadata: {name: other}, status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}}"))
	got := fmt.Sprint(s.Describe(model.Name{Namespace: "shop", Name: "web"}), s.Node("other").IPs, s.Node("absent"))
	if want := "map[10.0.0.1:{pod other z} fd00::1:{pod other z}] [192.0.2.1] <nil>"; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestLargeYAMLDocumentIsRefused(t *testing.T) {
	_, err := new(file).yamlValues(place{path: "a.yaml", line: 5}, make([]byte, maxYAMLDocument+1), nil)
	if want := "a.yaml:5: 33554433 bytes is over the limit of 32 MiB for one YAML document: split it, or use JSON"; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func BenchmarkLoad(b *testing.B) {
	var items []string
	for i := range 10000 {
		items = append(items, fmt.Sprintf(`{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s%d"},
  "spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 80}]}}`, i),
			fmt.Sprintf(`{"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
  "metadata": {"name": "s%d", "labels": {"kubernetes.io/service-name": "s%[1]d"}}, "ports": [{"port": 8080}],
  "endpoints": [{"addresses": ["10.244.0.1"], "nodeName": "a"}, {"addresses": ["10.244.0.2"], "nodeName": "b"}]}`, i))
	}
	list := `{"kind": "List", "items": [` + strings.Join(items, ",") + "]}"
	for name, content := range map[string]string{"JSON": list, "YAML": string(must(yaml.JSONToYAML([]byte(list))))} {
		b.Run(name, func(b *testing.B) {
			path := filepath.Join(b.TempDir(), "list")
			write(b, path, content)
			b.SetBytes(int64(len(content)))
			for b.Loop() {
				must(Load([]string{path}))
			}
		})
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(must(os.ReadFile("testdata/shop.yaml")))
	f.Add([]byte(`{"kind": "ServiceList", "items": [{"metadata": {"name": "a"}}]}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		if err := (&file{path: "a.yaml"}).decode(content); err != nil && !strings.HasPrefix(err.Error(), "a.yaml:") {
			t.Errorf("the error does not name the file: %v", err)
		}
	})
}
