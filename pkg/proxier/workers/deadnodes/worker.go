package deadnodes

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/liveness"
)

// Config is what a [Worker] is made of. Its functions are called from any goroutine.
type Config struct {
	// Self returns this node's name.
	Self func() string
	// Objects returns one Service and its slices, and Slices those of all Services.
	Objects func(model.Name) (*model.Service, []*model.EndpointSlice)
	Slices  func() []*model.EndpointSlice
	// Node fetches a Node, or nil if there is none. Nodes fetches all.
	Node  func(ctx context.Context, name string) (*model.Node, error)
	Nodes func(ctx context.Context) ([]*model.Node, error)

	// Table names the table that holds the rules now.
	Table func() rule.TableName
	// Match returns the frontend that a destination is translated by, or nil.
	Match func(model.Frontend) *ruleset.FrontendRules
	// SetOutages and HearReplies are the proxier's. Like Event they must not block.
	SetOutages  func(*model.Outages)
	HearReplies liveness.Switch
	Event       func(node, eventType, reason, message string)
	Metrics     *metrics.Metrics
}

// Worker implements [workers.Worker].
type Worker struct {
	Config
	reader   nft.Reader // its own, so that a check waits for no scrape
	flows    conntrack.Table
	hearing  *liveness.Hearing
	running  sync.WaitGroup
	fetchLog rate.Sometimes
	sampled  time.Time // when the sampler last ran
	regulars regulars  // the sampler's

	census, directory, rollCall, sampler, triage *task

	mu         sync.Mutex
	ledger     *ledger
	complaints complaints       // that triage has yet to see
	aside      map[string]*peer // as last published
	outages    *model.Outages
}

// New returns a worker that sends nothing until it runs.
func New(c Config) *Worker {
	w := &Worker{Config: c, ledger: newLedger(), complaints: complaints{}, hearing: liveness.NewHearing(c.HearReplies)}
	w.fetchLog.Interval = time.Hour
	w.sampled = time.Now()
	for f := range dead + 1 {
		c.Metrics.NodesChecked(f.String(), 0)
	}
	w.census = newTask(w.takeCensus)
	w.directory = newTask(w.fetchNodes)
	w.rollCall = newTask(w.callNodes)
	w.sampler = newTask(w.readSamples)
	w.triage = newTask(w.checkSuspects)
	return w
}

// Apply implements [workers.Worker].
func (w *Worker) Apply(c *workers.Commit) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	needsCensus := c.Full || len(c.Changes) > 0 && (w.ledger.censusDue(now) || w.hearing.InUse())
	for _, change := range c.Changes {
		service, slices := w.Objects(change.Name)
		if w.ledger.capture(change.Name, service, now) {
			w.publish()
			w.rollCall.Wake()
		}
		needsCensus = needsCensus || change.Name == apiService || w.ledger.outdatesCensus(change.Name, slices)
	}
	if needsCensus {
		w.census.Wake()
	}
}

// Run implements [workers.Worker].
func (w *Worker) Run(ctx context.Context) {
	defer w.reader.Close()
	defer w.flows.Close()
	defer w.running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, t := range []*task{w.census, w.directory, w.rollCall, w.sampler, w.triage} {
		w.running.Go(func() { t.Run(ctx) })
	}
	if err := awaitSamples(ctx, w.sampler.Wake); err != nil {
		klog.ErrorS(err, "Dead nodes will not be set aside")
	}
}

// update changes the ledger, and acts on what follows from that.
func (w *Worker) update(change func(l *ledger, now time.Time)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change(w.ledger, time.Now())
	w.publish()
}

// inspect is update for what cannot change a verdict.
func (w *Worker) inspect(look func(l *ledger, now time.Time)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	look(w.ledger, time.Now())
}

// task is a runner whose function says how long to rest after it, and when it
// has more to do, if ever. So an idle task costs no wake-up.
type task struct{ *runner.Runner }

func newTask(step func(context.Context) (rest time.Duration, next time.Time)) *task {
	t := new(task)
	var rest time.Duration
	var alarm *time.Timer
	run := func(ctx context.Context) error {
		if alarm != nil {
			alarm.Stop()
		}
		var next time.Time
		if rest, next = step(ctx); !next.IsZero() {
			alarm = time.AfterFunc(time.Until(next), t.Wake)
		}
		return nil
	}
	t.Runner = runner.NewPaced(run, func(_, _ time.Duration) time.Duration { return rest }, 0)
	return t
}
