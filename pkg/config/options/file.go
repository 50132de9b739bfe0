package options

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	goyaml "go.yaml.in/yaml/v2"
	"k8s.io/kube-proxy/config/v1alpha1"
	kjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"
)

// maxFileSize is also the most that a ConfigMap can hold.
const maxFileSize = 1 << 20

// readFile decodes a KubeProxyConfiguration. Faults of single fields go to r;
// the error is for a file that cannot be used at all.
func readFile(path string, r *report) (*v1alpha1.KubeProxyConfiguration, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("--config: %w", err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, fmt.Errorf("--config: %w", err)
	}
	cfg, err := decode(text, r)
	if err != nil {
		return nil, errors.New(oneLine(fmt.Sprintf("invalid configuration in %s: %v", path, err)))
	}
	return cfg, nil
}

func decode(text []byte, r *report) (*v1alpha1.KubeProxyConfiguration, error) {
	if len(text) > maxFileSize {
		return nil, errors.New("the file is larger than 1 MiB")
	}
	// The YAML parser also reads JSON, byte order marks and UTF-16.
	document, err := yaml.YAMLToJSON(text)
	if err != nil {
		return nil, explainSyntax(err, text)
	}
	switch {
	case string(document) == "null":
		return nil, errors.New("the file is empty")
	case document[0] != '{':
		return nil, errors.New("the file is not a YAML or JSON object")
	}
	if _, err := yaml.YAMLToJSONStrict(text); err != nil {
		r.warn("repeated fields, of which the last counts: %s", strings.TrimPrefix(err.Error(), "yaml: unmarshal errors:"))
	}
	if hasSecondDocument(text) {
		r.warn("only the first document of the configuration file is read")
	}

	cfg := &v1alpha1.KubeProxyConfiguration{}
	r.warnOf("unknown fields, ignored", decodeField(cfg, nil, document, r))
	// Without this check, a file cut off before its kind would pass for defaults.
	if want := v1alpha1.SchemeGroupVersion.String(); cfg.APIVersion != want || cfg.Kind != configKind {
		return nil, fmt.Errorf("apiVersion is %q and kind is %q, but they must be %s and %s", cfg.APIVersion, cfg.Kind, want, configKind)
	}
	return cfg, nil
}

var falseSpace = regexp.MustCompile(`(?m)^ *\t|\x{a0}`)

// explainSyntax points at white space that an editor does not show, and the parser does not name.
func explainSyntax(err error, text []byte) error {
	at := falseSpace.FindIndex(text)
	if at == nil {
		return err
	}
	line := 1 + bytes.Count(text[:at[0]], []byte("\n"))
	return fmt.Errorf("%w (line %d has a tab or a no-break space, which YAML does not take for a space)", err, line)
}

func hasSecondDocument(text []byte) bool {
	var first, second any
	documents := goyaml.NewDecoder(bytes.NewReader(text))
	return documents.Decode(&first) == nil && documents.Decode(&second) == nil && second != nil
}

// decodeField stores the value at path, and returns the unknown fields in it.
// The JSON decoder gives up at one bad value, often without naming it, so an
// object that fails is tried again member by member.
func decodeField(cfg *v1alpha1.KubeProxyConfiguration, path []string, value json.RawMessage, r *report) (unknown []string) {
	strict, err := kjson.UnmarshalStrict(nest(path, value), cfg, kjson.DisallowUnknownFields)
	if err == nil || string(value) == "null" {
		for _, err := range strict {
			unknown = append(unknown, strings.TrimPrefix(err.Error(), "unknown field "))
		}
		return unknown
	}

	// No field is deeper than logging.options.text.splitStream.
	const deepest = 4
	var members map[string]json.RawMessage
	if len(path) == deepest || json.Unmarshal(value, &members) != nil || len(members) == 0 {
		r.invalid(strings.Join(path, "."), "cannot use %.80s: %s", value, expectation(err))
		return nil
	}
	for _, key := range slices.Sorted(maps.Keys(members)) {
		unknown = append(unknown, decodeField(cfg, append(slices.Clip(path), key), members[key], r)...)
	}
	return unknown
}

// nest returns a document that holds only the value at path.
func nest(path []string, value json.RawMessage) json.RawMessage {
	for _, key := range slices.Backward(path) {
		value, _ = json.Marshal(map[string]json.RawMessage{key: value}) // value is valid JSON
	}
	return value
}

// expectation words a decoding error without Go's type names where it can.
func expectation(err error) string {
	var mismatch *json.UnmarshalTypeError
	if !errors.As(err, &mismatch) {
		return err.Error()
	}
	switch kind := mismatch.Type.Kind().String(); kind {
	case "bool":
		return "must be true or false"
	case "string":
		return `must be text; a duration needs a unit, as in "30s"`
	case "slice":
		return "must be a list"
	case "struct", "map":
		return "must be a set of fields"
	default:
		return "must be a number (" + kind + ")"
	}
}
