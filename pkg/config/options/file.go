package options

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"k8s.io/kube-proxy/config/v1alpha1"
	kjson "sigs.k8s.io/json"

	"github.com/nftproxy/nftproxy/pkg/config/internal/yamljson"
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
	documents, err := (&yamljson.Converter{MaxExpansion: maxFileSize}).Convert(text, 1)
	switch {
	case err != nil:
		return nil, err
	case len(documents) == 0:
		return nil, errors.New("the file is empty")
	case documents[0].JSON[0] != '{':
		return nil, errors.New("the file is not a YAML or JSON object")
	case len(documents) > 1:
		r.warn("only the first document of the configuration file is read")
	}
	var repeated []string
	for _, key := range documents[0].Repeated {
		repeated = append(repeated, fmt.Sprintf("%.64q on line %d", key.Name, key.Line))
	}
	r.warnOf("repeated fields, of which the last counts", repeated)

	cfg := &v1alpha1.KubeProxyConfiguration{}
	r.warnOf("unknown fields, ignored", decodeField(cfg, nil, documents[0].JSON, r))
	// Without this check, a file cut off before its kind would pass for defaults.
	if want := v1alpha1.SchemeGroupVersion.String(); cfg.APIVersion != want || cfg.Kind != configKind {
		return nil, fmt.Errorf("apiVersion is %q and kind is %q, but they must be %s and %s",
			cfg.APIVersion, cfg.Kind, want, configKind)
	}
	return cfg, nil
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
		field := strings.Join(path, ".")
		r.invalid(field, "cannot use %.80s: %s", value, expectation(field, err))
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

// expectation says what the field at path must hold, given the error from decoding it.
func expectation(path string, err error) string {
	switch {
	case strings.HasSuffix(path, "Period"), strings.HasSuffix(path, "Timeout"):
		// A duration is recognised by its name, because the decoder's error only asks for a string.
		return `must be a duration with a unit, as in "30s"`
	case path == "clusterCIDR":
		return `must be one string, as in "10.244.0.0/16,fd00:244::/56"`
	}
	return yamljson.Expectation(err)
}
