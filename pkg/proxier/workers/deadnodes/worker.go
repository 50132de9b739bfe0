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
	// SetOutages tells the proxier which nodes are set aside, HearReplies has its rules note replies to clients,
	// and Event records an event on a Node. None of them may block.
	SetOutages  func(*model.Outages)
	HearReplies liveness.Switch
	Event       func(node, eventType, reason, message string)
	Metrics     *metrics.Metrics
}

// Worker implements [workers.Worker].
type Worker struct {
	Config
	reader   nft.Reader // not shared, so that a check never waits for a scrape of the metrics
	flows    conntrack.Table
	hearing  *liveness.Hearing
	running  sync.WaitGroup
	fetchLog rate.Sometimes
	sampled  time.Time // when the sampler last ran
	regulars regulars  // only the sampler uses it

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
	// While a node is in doubt, its list of endpoints must be current, so any change is worth a census.
	anyChangeCounts := w.ledger.censusDue(now) || w.hearing.InUse()
	needsCensus := c.Full || len(c.Changes) > 0 && anyChangeCounts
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

// update changes the ledger under the lock, and then publishes any change to the nodes that are set aside.
func (w *Worker) update(change func(l *ledger, now time.Time)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change(w.ledger, time.Now())
	w.publish()
}

// inspect uses the ledger under the lock, and publishes nothing. The function may change the ledger,
// but not which nodes are set aside.
func (w *Worker) inspect(look func(l *ledger, now time.Time)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	look(w.ledger, time.Now())
}

// task runs a step whenever it is woken. The step returns the least time until the next run, and the time at
// which the task should wake itself. That time is zero if there is no more to do, so an idle task holds no timer.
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
		rest, next = step(ctx)
		if !next.IsZero() {
			alarm = time.AfterFunc(time.Until(next), t.Wake)
		}
		return nil
	}
	t.Runner = runner.NewPaced(run, func(_, _ time.Duration) time.Duration { return rest }, 0)
	return t
}
