package config

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Every node reports the same problems, so each one must say little.
const (
	eventQueue      = 256
	eventBurst      = 25
	eventsPerSecond = 0.2
	// eventRepeat is how long an event is not sent again. Servers keep one for an hour.
	eventRepeat     = 30 * time.Minute
	eventsRecalled  = 4096
	eventAttempts   = 8
	eventTimeout    = 15 * time.Second
	maxEventMessage = 1024
)

const component = "nftproxy"

// Events sends Kubernetes events in the background. Its methods never block:
// when the queue is full, an event is dropped. A nil Events drops them all.
type Events struct {
	client     *Client
	nodeName   string
	queue      chan event
	limiter    flowcontrol.RateLimiter
	firstRetry time.Duration

	mu     sync.Mutex
	queued map[event]time.Time
}

type event struct {
	about                     v1.ObjectReference
	severity, reason, message string
}

// NewEvents returns an Events that reports as the named node. It sends nothing until Run.
func NewEvents(client *Client, nodeName string) *Events {
	return &Events{
		client:     client,
		nodeName:   nodeName,
		queue:      make(chan event, eventQueue),
		limiter:    flowcontrol.NewTokenBucketRateLimiter(eventsPerSecond, eventBurst),
		firstRetry: time.Second,
		queued:     map[event]time.Time{},
	}
}

// Warn reports a problem on a Service. The same one may be reported at every sync.
func (e *Events) Warn(service model.Name, uid string, p model.Problem) {
	about := v1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: service.Namespace, Name: service.Name, UID: types.UID(uid)}
	e.enqueue(event{about, v1.EventTypeWarning, p.Reason, p.Message})
}

// Starting reports on the Node that the proxy has started.
func (e *Events) Starting(node string) {
	// The kubelet gives a Node's name as its UID, and kubectl describe looks for that.
	about := v1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node, UID: types.UID(node)}
	e.enqueue(event{about, v1.EventTypeNormal, "Starting", "Starting " + component})
}

func (e *Events) enqueue(ev event) {
	if e == nil {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if time.Since(e.queued[ev]) < eventRepeat {
		return
	}
	select {
	case e.queue <- ev:
		if len(e.queued) == eventsRecalled {
			clear(e.queued)
		}
		e.queued[ev] = time.Now()
	default:
	}
}

// Run sends events until ctx ends.
func (e *Events) Run(ctx context.Context) {
	if e == nil {
		return
	}
	for {
		select {
		case <-ctx.Done():
			return
		case ev := <-e.queue:
			if err := e.send(ctx, e.object(ev, time.Now())); err != nil && ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Cannot send an event", "reason", ev.reason, "object", klog.KRef(ev.about.Namespace, ev.about.Name))
			}
		}
	}
}

func (e *Events) object(ev event, now time.Time) *v1.Event {
	namespace := cmp.Or(ev.about.Namespace, metav1.NamespaceDefault)
	prefix := strings.TrimRight(fmt.Sprintf("%.200s", ev.about.Name), ".-")
	return &v1.Event{
		TypeMeta:            metav1.TypeMeta{APIVersion: "v1", Kind: "Event"},
		ObjectMeta:          metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprintf("%s.%x", prefix, now.UnixNano())},
		InvolvedObject:      ev.about,
		Type:                ev.severity,
		Reason:              ev.reason,
		Message:             strings.ToValidUTF8(ev.message[:min(len(ev.message), maxEventMessage)], ""),
		Source:              v1.EventSource{Component: component, Host: e.nodeName},
		ReportingController: component,
		ReportingInstance:   e.nodeName,
		FirstTimestamp:      metav1.NewTime(now),
		LastTimestamp:       metav1.NewTime(now),
		Count:               1,
	}
}

// send retries for about two minutes, unless the server refuses for good.
func (e *Events) send(ctx context.Context, ev *v1.Event) error {
	body, err := json.Marshal(ev)
	if err != nil {
		return err
	}
	if err := e.limiter.Wait(ctx); err != nil {
		return err
	}
	for attempt := 1; ; attempt++ {
		err := e.post(ctx, ev.Namespace, body)
		if err == nil || apierrors.IsAlreadyExists(err) { // an earlier attempt got through
			return nil
		}
		passing := isOutage(err) || apierrors.IsTooManyRequests(err)
		if !passing || attempt == eventAttempts || !sleep(ctx, e.firstRetry<<(attempt-1)) {
			return err
		}
	}
}

func (e *Events) post(ctx context.Context, namespace string, body []byte) error {
	if err := e.client.limiter.Wait(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	response, err := e.client.do(ctx, http.MethodPost, "/api/v1/namespaces/"+url.PathEscape(namespace)+"/events", nil, bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.Copy(io.Discard, response.Body)
	return err
}
