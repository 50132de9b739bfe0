package main

import (
	"cmp"
	"context"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/files"
	"github.com/nftproxy/nftproxy/pkg/config/model"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier"
)

// source is where objects come from: manifests or an API server.
type source struct {
	nodeName  string
	manifests *files.Snapshot
	client    *config.Client
	events    *config.Events // nil, which drops them, without a server
	watcher   *config.Watcher
}

// openSource reads the manifests or the credentials, and connects to nothing.
func openSource(o *options.Options) (*source, error) {
	s := &source{nodeName: o.Proxy.NodeName}
	var err error
	if len(o.FromFiles) > 0 {
		s.manifests, err = files.Load(o.FromFiles)
	} else {
		s.client, err = config.NewClient(o.Client)
	}
	return s, err
}

// start returns the functions that feed the tracker until their context ends.
func (s *source) start(tracker *proxier.Tracker, m *metrics.Metrics) []job {
	if s.manifests != nil {
		return []job{func(ctx context.Context) error { return s.followFiles(ctx, tracker, m) }}
	}
	klog.InfoS("Watching the API server", "server", s.client.Server(), "node", s.nodeName)
	s.watcher, s.events = config.NewWatcher(s.client, s.nodeName, tracker), config.NewEvents(s.client, s.nodeName)
	return []job{infallible(s.watcher.Run), infallible(s.events.Run)}
}

func (s *source) followFiles(ctx context.Context, tracker *proxier.Tracker, m *metrics.Metrics) error {
	h := assumedNode{tracker, &model.Node{Name: s.nodeName}}
	h.OnNodeUpdate(nil)
	warned := s.manifests.Warnings
	warn(warned, nil)
	s.manifests.Deliver(h, s.nodeName)
	return files.Watch(ctx, s.manifests, h, s.nodeName, func(snapshot *files.Snapshot, err error) {
		if m.ManifestsReloaded(err); err != nil {
			klog.ErrorS(err, "The manifests are broken; the last good ones stay in force")
			return
		}
		klog.V(1).InfoS("Reloaded the manifests")
		warn(snapshot.Warnings, warned)
		warned = snapshot.Warnings
	})
}

func (s *source) staleness() (list []metrics.WatchStaleness) {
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
