package config

import (
	"context"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Every node reports the same problems, so each must send few events. client-go limits the events about each object,
// but not their total: see getSpamKey in
// https://github.com/kubernetes/client-go/blob/v0.37.2/tools/record/events_cache.go
const (
	eventBurst      = 25
	eventsPerSecond = 0.2
	eventTimeout    = 15 * time.Second
	maxEventMessage = 1024
)

// Events sends Kubernetes events in the background. Its methods never block. A
// nil Events drops them all.
type Events struct {
	recorder record.EventRecorder
}

// NewEvents returns an Events that reports as the named node, until ctx ends.
func NewEvents(ctx context.Context, client *Client, nodeName string) *Events {
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	broadcaster.StartRecordingToSink(&eventSink{
		ctx:     ctx,
		client:  client.rest,
		limiter: flowcontrol.NewTokenBucketRateLimiter(eventsPerSecond, eventBurst),
	})
	// The recorder is given references only, so it needs no scheme.
	return &Events{broadcaster.NewRecorder(nil, v1.EventSource{Component: "nftproxy", Host: nodeName})}
}

// WarnService reports a problem on a Service.
func (e *Events) WarnService(service model.Name, uid string, p model.Problem) {
	about := &v1.ObjectReference{
		APIVersion: "v1", Kind: "Service", Namespace: service.Namespace, Name: service.Name, UID: types.UID(uid),
	}
	e.record(about, v1.EventTypeWarning, p.Reason, p.Message)
}

// NodeEvent reports on any Node. The type is v1.EventTypeNormal or v1.EventTypeWarning.
func (e *Events) NodeEvent(node, eventType, reason, message string) {
	// The kubelet gives a Node's name as its UID, and kubectl describe looks for that.
	about := &v1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node, UID: types.UID(node)}
	e.record(about, eventType, reason, message)
}

func (e *Events) record(about *v1.ObjectReference, eventType, reason, message string) {
	if e != nil {
		message = message[:min(len(message), maxEventMessage)]
		e.recorder.Event(about, eventType, reason, strings.ToValidUTF8(message, "")) // the cut may split a character
	}
}

// eventSink stands in for the typed client of events.
type eventSink struct {
	ctx     context.Context
	client  *rest.RESTClient
	limiter flowcontrol.RateLimiter
}

func (s *eventSink) Create(e *v1.Event) (*v1.Event, error) {
	return s.send(e, s.client.Post().Body(e))
}

func (s *eventSink) Update(e *v1.Event) (*v1.Event, error) {
	return s.send(e, s.client.Put().Name(e.Name).Body(e))
}

func (s *eventSink) Patch(e *v1.Event, patch []byte) (*v1.Event, error) {
	return s.send(e, s.client.Patch(types.StrategicMergePatchType).Name(e.Name).Body(patch))
}

func (s *eventSink) send(e *v1.Event, request *rest.Request) (*v1.Event, error) {
	if err := s.limiter.Wait(s.ctx); err != nil {
		return nil, err
	}
	stored := new(v1.Event)
	err := request.AbsPath(coreAPI).Namespace(e.Namespace).Resource("events").Timeout(eventTimeout).Do(s.ctx).Into(stored)
	return stored, err
}
