package config

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"math/rand/v2"
	"net/url"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/nftproxy/nftproxy/pkg/config/wire"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// The resourceVersions with a meaning of their own in a list.
const (
	anyVersion    = "0" // whatever the server's watch cache holds
	latestVersion = ""
)

// errBadEvent means that an event is lost, which only a new list makes up for.
var errBadEvent = errors.New("unreadable event")

// mirror keeps a handler's copy of one resource equal to the server's. It does
// the job of client-go's reflector and store, but remembers only a name and a
// hash for each object.
//
// It lists, and never asks for a streaming list: a plain list works with every
// server, and takes no more memory when read item by item.
type mirror struct {
	resource
	client  *Client
	handler Handler
	timing  timing

	version string // of the last list or event
	known   map[model.Name]uint64
	seed    maphash.Seed
}

func newMirror(client *Client, r resource, h Handler, t timing) *mirror {
	return &mirror{resource: r, client: client, handler: h, timing: t, version: anyVersion, seed: maphash.MakeSeed()}
}

func (m *mirror) get(ctx context.Context, query url.Values, patience time.Duration) (*answer, error) {
	maps.Copy(query, m.selector)
	if m.version != latestVersion {
		query.Set("resourceVersion", m.version)
	}
	return m.client.get(ctx, m.group+"/"+m.name, query, patience)
}

// list delivers what differs in a state no older than the last one. If it fails,
// it delivers nothing.
func (m *mirror) list(ctx context.Context) error {
	a, err := m.get(ctx, url.Values{}, m.timing.listSilence)
	if err != nil {
		if isExpired(err) {
			m.version = latestVersion
		}
		return err
	}
	defer a.close()

	listed := make(map[model.Name]uint64, len(m.known))
	var updates []func()
	version, err := a.format.List(a, func(raw []byte) error {
		hash := maphash.Bytes(m.seed, raw)
		o, err := m.decode(a.format, raw)
		listed[o.name] = hash
		if m.known[o.name] != hash {
			updates = append(updates, o.deliver)
		}
		return err
	})
	if err != nil {
		return err
	}
	if version == "" {
		// Taking a stranger's "{}" for an empty list would delete every Service.
		return errors.New("the answer is not a list: it has no resourceVersion")
	}
	m.version = version
	m.replace(listed, updates)
	return nil
}

func (m *mirror) replace(listed map[model.Name]uint64, updates []func()) {
	InBatch(m.handler, func() {
		for name := range m.known {
			if _, ok := listed[name]; !ok {
				m.remove(name)
			}
		}
		for _, deliver := range updates {
			deliver()
		}
		m.settle()
	})
	if m.known == nil && m.synced != nil {
		m.synced()
	}
	m.known = listed
}

func (m *mirror) settle() {
	if m.settled != nil {
		m.settled()
	}
}

// watch delivers events until the server ends the watch, or it has been quiet
// for so long that only a new one can show that the server is still there.
func (m *mirror) watch(ctx context.Context, opened func()) error {
	a, err := m.get(ctx, url.Values{
		"watch":               {"true"},
		"allowWatchBookmarks": {"true"},
		// Renewing watches spreads the nodes over the API servers again.
		"timeoutSeconds": {strconv.Itoa(300 + rand.N(300))},
	}, m.timing.watchSilence)
	if err != nil {
		return err
	}
	defer a.close()
	if a.pinged {
		a.patience = m.timing.pingedWatchSilence
	}
	opened()
	err = a.format.Watch(a, func(event watch.EventType, raw []byte) error { return m.apply(a.format, event, raw) })
	if errors.Is(err, errSilent) {
		return nil
	}
	return err
}

func (m *mirror) apply(format wire.Format, event watch.EventType, raw []byte) error {
	if event == watch.Error {
		failure := new(apierrors.StatusError)
		if err := format.Decode(raw, nil, &failure.ErrStatus); err != nil {
			return fmt.Errorf("%w: %w", errBadEvent, err)
		}
		return failure
	}
	hash := maphash.Bytes(m.seed, raw)
	o, err := m.decode(format, raw)
	if err != nil {
		return fmt.Errorf("%w: %w", errBadEvent, err)
	}
	switch event {
	case watch.Added, watch.Modified:
		o.deliver()
		m.known[o.name] = hash
	case watch.Deleted:
		m.remove(o.name)
		delete(m.known, o.name)
	case watch.Bookmark:
	default:
		return fmt.Errorf("%w: type %q", errBadEvent, event)
	}
	m.settle()
	m.version = o.version
	return nil
}

// isExpired reports whether the server cannot serve a resourceVersion, because
// it is too old or, after etcd was restored from a backup, too new.
func isExpired(err error) bool {
	return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) ||
		apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge)
}

// unavailable reports whether err means that the proxy must do without the resource.
func (m *mirror) unavailable(err error) bool {
	return m.optional && (apierrors.IsNotFound(err) || apierrors.IsForbidden(err))
}

// explain adds the remedy to the errors that have one.
func (m *mirror) explain(err error) error {
	switch {
	case apierrors.IsForbidden(err):
		return fmt.Errorf("%w; bind the ClusterRole system:node-proxier to this user", err)
	case apierrors.IsUnauthorized(err):
		return fmt.Errorf("%w; the server does not accept these credentials", err)
	}
	return err
}
