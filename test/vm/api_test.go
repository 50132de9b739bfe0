//go:build vm

package vm

import (
	"encoding/json"
	"net"
	"net/http"
	"path"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// serveFixedAPI gives kube-proxy objects that never change, and returns the flag that
// points it there. A real API server takes minutes to start on an emulated CPU.
func serveFixedAPI(r *lab.Rig, objects []lab.Object) (flag string) {
	kinds := map[string]struct{ apiVersion, kind string }{
		"nodes":          {"v1", "Node"},
		"services":       {"v1", "Service"},
		"endpointslices": {"discovery.k8s.io/v1", "EndpointSlice"},
		"servicecidrs":   {"networking.k8s.io/v1", "ServiceCIDR"},
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		resource, known := kinds[path.Base(request.URL.Path)]
		if !known {
			http.NotFound(w, request)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		if request.URL.Query().Has("watch") {
			_ = http.NewResponseController(w).Flush() // fails only if the client has gone
			<-request.Context().Done()
			return
		}
		var items []lab.Object
		for _, o := range objects {
			if o.GetObjectKind().GroupVersionKind().Kind == resource.kind {
				items = append(items, o)
			}
		}
		_ = json.NewEncoder(w).Encode(map[string]any{
			"apiVersion": resource.apiVersion, "kind": resource.kind + "List",
			"metadata": map[string]string{"resourceVersion": "1"}, "items": items,
		})
	})}
	listener := r.Node.Listen("127.0.0.1:0")
	r.Must(listener.(*net.TCPListener).SetDeadline(time.Time{}))
	go func() { _ = server.Serve(listener) }() // ends with the test
	r.Cleanup(func() { server.Close() })
	return "--master=http://" + listener.Addr().String()
}
