package daemon

import (
	"cmp"
	"context"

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
	NodeName  string
	Manifests *files.Snapshot
	Client    *config.Client
	events    *config.Events // nil, which drops them, without a server
	watcher   *config.Watcher
}

// OpenSource reads the manifests or the credentials, and connects to nothing.
func OpenSource(o *options.Options) (*Source, error) {
	s := &Source{NodeName: o.Proxy.NodeName}
	var err error
	if len(o.FromFiles) > 0 {
		s.Manifests, err = files.Load(o.FromFiles)
	} else {
		s.Client, err = config.NewClient(o.Client)
	}
	return s, err
}

// start returns the functions that feed the tracker until their context ends.
func (s *Source) start(tracker *proxier.Tracker, m *metrics.Metrics) []job {
	if s.Manifests != nil {
		return []job{func(ctx context.Context) error { return s.followFiles(ctx, tracker, m) }}
	}
	klog.InfoS("Watching the API server", "server", s.Client.Server(), "node", s.NodeName)
	s.watcher, s.events = config.NewWatcher(s.Client, s.NodeName, tracker), config.NewEvents(s.Client, s.NodeName)
	return []job{infallible(s.watcher.Run), infallible(s.events.Run)}
}

func (s *Source) followFiles(ctx context.Context, tracker *proxier.Tracker, m *metrics.Metrics) error {
	h := assumedNode{tracker, &model.Node{Name: s.NodeName}}
	h.OnNodeUpdate(nil)
	warned := s.Manifests.Warnings
	Warn(warned, nil)
	s.Manifests.Deliver(h, s.NodeName)
	return files.Watch(ctx, s.Manifests, h, s.NodeName, func(snapshot *files.Snapshot, err error) {
		if m.ManifestsReloaded(err); err != nil {
			klog.ErrorS(err, "The manifests are broken; the last good ones stay in force")
			return
		}
		klog.V(1).InfoS("Reloaded the manifests")
		Warn(snapshot.Warnings, warned)
		warned = snapshot.Warnings
	})
}

func (s *Source) staleness() (list []metrics.WatchStaleness) {
	if s.watcher != nil {
		for _, w := range s.watcher.Staleness() {
			list = append(list, metrics.WatchStaleness(w))
		}
	}
	return list
}

// assumedNode stands in for a Node that the manifests lack. No kubelet is
// going to add one, and /healthz would fail for ever.
type assumedNode struct {
	*proxier.Tracker
	node *model.Node
}

func (h assumedNode) OnNodeUpdate(node *model.Node) { h.Tracker.OnNodeUpdate(cmp.Or(node, h.node)) }
