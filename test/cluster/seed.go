package cluster

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path"
	"slices"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nftproxy/nftproxy/test/lab"
)

// Seed stores new Services and EndpointSlices straight in etcd, many times
// faster than Apply. The API server then serves them like any others, but has
// validated nothing. Call it between New and StartAPIServer.
func (c *Cluster) Seed(objects ...lab.Object) {
	c.t.Helper()
	const perTransaction = 32 // with up to three keys each, under etcd's limit of 128
	lab.Must(c.t, each(slices.Collect(slices.Chunk(objects, perTransaction)), func(batch []lab.Object) error {
		records := map[string]lab.Object{}
		for _, o := range batch {
			if err := addRecords(records, o); err != nil {
				return err
			}
		}
		return c.putAll(records)
	}))
}

// addRecords adds what the API server would store for o, by etcd key.
func addRecords(records map[string]lab.Object, o lab.Object) error {
	name := path.Join(o.GetNamespace(), o.GetName())
	switch o := o.(type) {
	case *discoveryv1.EndpointSlice:
		records["/registry/endpointslices/"+name] = o.DeepCopy()
	case *v1.Service:
		records["/registry/services/specs/"+name] = o.DeepCopy()
		// Without these, the API server would spend minutes on repairing its allocations.
		for i, ip := range o.Spec.ClusterIPs {
			records["/registry/ipaddresses/"+ip] = &networkingv1.IPAddress{
				TypeMeta: metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "IPAddress"},
				ObjectMeta: metav1.ObjectMeta{Name: ip, Labels: map[string]string{
					networkingv1.LabelIPAddressFamily: string(o.Spec.IPFamilies[i]),
					networkingv1.LabelManagedBy:       "ipallocator.k8s.io",
				}},
				Spec: networkingv1.IPAddressSpec{
					ParentRef: &networkingv1.ParentReference{Resource: "services", Namespace: o.Namespace, Name: o.Name},
				},
			}
		}
	default:
		return fmt.Errorf("cannot seed a %T", o)
	}
	return nil
}

// putAll writes one transaction through etcd's JSON gateway.
func (c *Cluster) putAll(records map[string]lab.Object) error {
	type put struct {
		Key   []byte `json:"key"`
		Value []byte `json:"value"`
	}
	var puts []map[string]put
	for key, o := range records {
		o.SetUID(types.UID(rand.Text()))
		o.SetCreationTimestamp(metav1.Now())
		value, err := encode(o)
		if err != nil {
			return err
		}
		puts = append(puts, map[string]put{"requestPut": {[]byte(key), value}})
	}
	body, err := json.Marshal(map[string][]map[string]put{"success": puts})
	if err != nil {
		return err
	}
	client := http.Client{Timeout: lab.Patience}
	resp, err := client.Post(c.etcdURL+"/v3/kv/txn", "application/json", bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("etcd: %s: %s", resp.Status, answer)
	}
	return err
}
