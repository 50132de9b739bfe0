package daemon

import (
	"cmp"
	"context"
	"net/netip"
	"sync/atomic"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/files"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Source is where objects come from: manifests or an API server.
type Source struct {
	NodeName string
	Client   *config.Client // nil with manifests
	// Events is nil with manifests, and until start is called. A nil Events drops all events.
	*config.Events

	watcher       *config.Watcher
	manifests     atomic.Pointer[files.Snapshot] // the last good ones
	manifestError atomic.Pointer[error]
}

// OpenSource reads the manifests or the credentials, and connects to nothing.
func OpenSource(o *options.Options) (*Source, error) {
	s := &Source{NodeName: o.Proxy.NodeName}
	if len(o.FromFiles) > 0 {
		manifests, err := files.Load(o.FromFiles)
		s.manifests.Store(manifests)
		return s, err
	}
	client, err := config.NewClient(o.Client)
	s.Client = client
	return s, err
}

// List tells h the present objects, once. The warnings are about the manifests.
func (s *Source) List(ctx context.Context, h config.Handler) (warnings []string, err error) {
	if s.Client != nil {
		return nil, config.List(ctx, s.Client, s.NodeName, h)
	}
	manifests := s.manifests.Load()
	manifests.Deliver(h, s.NodeName)
	return manifests.Warnings, nil
}

// Node fetches any Node. It returns nil if there is none of that name.
func (s *Source) Node(ctx context.Context, name string) (*model.Node, error) {
	if s.Client != nil {
		return s.Client.Node(ctx, name)
	}
	return s.manifests.Load().Node(name), nil
}

// Nodes fetches all Nodes.
func (s *Source) Nodes(ctx context.Context) ([]*model.Node, error) {
	if s.Client != nil {
		return s.Client.Nodes(ctx)
	}
	return s.manifests.Load().Nodes(), nil
}

// Describe fetches the pod, node and zone of a Service's endpoints.
func (s *Source) Describe(ctx context.Context, service model.Name) (map[netip.Addr]model.EndpointInfo, error) {
	if s.Client != nil {
		return s.Client.Describe(ctx, service)
	}
	return s.manifests.Load().Describe(service), nil
}

// preload fetches the first lists before start is called, to prove that the API server answers.
func (s *Source) preload(ctx context.Context, tracker *proxier.Tracker) error {
	if s.Client == nil {
		return nil
	}
	s.watcher = config.NewWatcher(s.Client, s.NodeName, tracker)
	return s.watcher.Preload(ctx)
}

// start returns the function that feeds the tracker until its context ends.
func (s *Source) start(tracker *proxier.Tracker, m *metrics.Metrics) func(context.Context) {
	if s.Client == nil {
		return func(ctx context.Context) { s.followFiles(ctx, tracker, m) }
	}
	klog.InfoS("Watching the API server", "server", s.Client.Server(), "node", s.NodeName)
	eventsCtx, stopEvents := context.WithCancel(context.Background())
	s.Events = config.NewEvents(eventsCtx, s.Client, s.NodeName)
	if s.watcher == nil {
		s.watcher = config.NewWatcher(s.Client, s.NodeName, tracker)
	}
	return func(ctx context.Context) {
		defer stopEvents()
		s.watcher.Run(ctx)
	}
}

func (s *Source) followFiles(ctx context.Context, tracker *proxier.Tracker, m *metrics.Metrics) {
	h := assumedNode{tracker, &model.Node{Name: s.NodeName}}
	h.OnNodeUpdate(nil)
	first := s.manifests.Load()
	Warn(first.Warnings, nil)
	first.Deliver(h, s.NodeName)
	files.Watch(ctx, first, h, s.NodeName, func(next *files.Snapshot, err error) {
		if err != nil {
			klog.ErrorS(err, "The manifests are broken; the last good ones stay in force")
		} else {
			klog.V(1).InfoS("Reloaded the manifests")
		}
		previous := s.manifests.Swap(next)
		Warn(next.Warnings, previous.Warnings)
		s.manifestError.Store(&err)
		m.ManifestsReloaded(err)
	})
}

func (s *Source) staleness() []model.Staleness {
	if s.watcher == nil {
		return nil
	}
	return s.watcher.Staleness()
}

// assumedNode gives the tracker a bare Node if the manifests have none of our name. Without a Node /healthz fails,
// and no kubelet is going to add one.
type assumedNode struct {
	*proxier.Tracker
	node *model.Node
}

func (h assumedNode) OnNodeUpdate(node *model.Node) { h.Tracker.OnNodeUpdate(cmp.Or(node, h.node)) }
