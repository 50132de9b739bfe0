// Package query carries questions from the commands to the daemon of their network namespace.
//
// Questions and answers are JSON over HTTP, on the Unix socket of package instance, which admits only root and the
// daemon's user. The daemon answers on the HTTP server's goroutines. They change nothing, and read the view that the
// sync loop publishes, so a slow query does not hold up a sync.
package query

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// timeout bounds a query on the client's side.
	timeout = 30 * time.Second
	// maxAtOnce bounds the queries that are worked on together, so that a burst leaves CPU and memory for the syncs.
	maxAtOnce = 2
)

// Question is the URL path of something that a daemon can be asked. Q is the type of the request, and A of the answer.
type Question[Q, A any] string

// The questions.
const (
	Explain Question[explain.Query, *explain.Report] = "/explain"
	// Flows takes a target, or "" for every Service.
	Flows    Question[string, *flows.Report]  = "/flows"
	Services Question[struct{}, []model.Name] = "/services"
	// Node takes a name, and gives nil if no Node has it.
	Node         Question[string, *model.Node]      = "/node"
	Doctor       Question[struct{}, *doctor.Daemon] = "/doctor"
	DaemonStatus Question[struct{}, *Status]        = "/status"
)

// Ask puts the question to the daemon of the caller's network namespace.
func (q Question[Q, A]) Ask(ctx context.Context, about Q) (answer A, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := instance.Dial(ctx)
	if err != nil {
		return answer, err
	}
	defer conn.Close()
	body, _ := json.Marshal(about) // plain data always encodes
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://nftproxy"+string(q), bytes.NewReader(body))
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return conn, nil
	}}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return answer, fmt.Errorf("the daemon did not answer: %w", err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		complaint, err := io.ReadAll(response.Body)
		return answer, errors.Join(errors.New(screen.Escape(strings.TrimSpace(string(complaint)))), err)
	}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return answer, fmt.Errorf("read the daemon's answer: %w", err)
	}
	return answer, nil
}

// Server is the HTTP handler that answers questions.
type Server struct {
	http.ServeMux
	turns *semaphore.Weighted
}

// NewServer returns a server that knows no question yet.
func NewServer() *Server { return &Server{turns: semaphore.NewWeighted(maxAtOnce)} }

// Handle has s answer the question with a function, which may be called from any goroutine.
func (q Question[Q, A]) Handle(s *Server, answer func(context.Context, Q) (A, error)) {
	// The semaphore is held only while the answer is computed. A client that is slow to send or to read blocks no
	// other.
	inTurn := func(r *http.Request) (none A, err error) {
		var about Q
		if err := json.NewDecoder(r.Body).Decode(&about); err != nil {
			return none, err
		}
		if err := s.turns.Acquire(r.Context(), 1); err != nil {
			return none, err
		}
		defer s.turns.Release(1)
		return answer(r.Context(), about)
	}
	s.HandleFunc("POST "+string(q), func(w http.ResponseWriter, r *http.Request) {
		if v, err := inTurn(r); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		} else {
			_ = json.NewEncoder(w).Encode(v) // the client notices a broken answer
		}
	})
}
