// Package query carries questions from the commands to the daemon of their
// network namespace.
//
// It is HTTP and JSON on the socket of package instance, which admits only root
// and the daemon's user. Every route only reads, from views that no sync waits for.
package query

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// timeout bounds a query on the client's side.
	timeout = 30 * time.Second
	// maxAtOnce keeps a burst of queries from taking the syncs' processors and memory.
	maxAtOnce = 2

	explainPath, statusPath, servicesPath, doctorPath = "/explain", "/status", "/services", "/doctor"
	flowsPath                                         = "/flows"
)

// Server answers queries. Its functions may be called from any goroutine.
type Server struct {
	View     *proxier.View
	Live     *explain.Live
	Describe explain.Describer
	Status   func() *Status
	Doctor   func(context.Context) (doctor.Daemon, error)
}

// Serve answers on l until ctx ends.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	mux, turns := http.NewServeMux(), make(chan struct{}, maxAtOnce)
	handle(mux, turns, explainPath, s.explain)
	handle(mux, turns, flowsPath, func(r *http.Request) (*flows.Report, error) {
		return explain.Flows(s.View, r.FormValue("target"))
	})
	handle(mux, turns, statusPath, func(*http.Request) (*Status, error) { return s.Status(), nil })
	handle(mux, turns, servicesPath, func(*http.Request) ([]model.Name, error) { return Names(s.View), nil })
	handle(mux, turns, doctorPath, func(r *http.Request) (doctor.Daemon, error) { return s.Doctor(r.Context()) })
	server := bind.NewClients().NewServer(mux)
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(l); ctx.Err() == nil {
		return err
	}
	return nil
}

func handle[T any](mux *http.ServeMux, turns chan struct{}, path string, answer func(*http.Request) (T, error)) {
	// The turn ends before the answer is sent, so that a stalled client holds up nobody.
	inTurn := func(r *http.Request) (v T, err error) {
		select {
		case turns <- struct{}{}:
			defer func() { <-turns }()
			return answer(r)
		case <-r.Context().Done():
			return v, r.Context().Err()
		}
	}
	mux.HandleFunc("GET "+path, func(w http.ResponseWriter, r *http.Request) {
		if v, err := inTurn(r); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		} else {
			_ = json.NewEncoder(w).Encode(v) // the client notices a broken answer
		}
	})
}

func (s *Server) explain(r *http.Request) (*explain.Report, error) {
	var from netip.Addr
	if err := from.UnmarshalText([]byte(r.FormValue("from"))); err != nil {
		return nil, err
	}
	report, err := explain.Explain(s.View, s.Live, explain.Query{Target: r.FormValue("target"), From: from})
	if err == nil && r.Form.Has("traffic") {
		report.AddTraffic(r.Context(), s.View, s.Describe)
	}
	return report, err
}

// Names lists a view's Services, in order.
func Names(view *proxier.View) (names []model.Name) {
	for _, p := range view.Programs() {
		names = append(names, p.Plan.Service.Name)
	}
	slices.SortFunc(names, model.Name.Compare)
	return names
}
