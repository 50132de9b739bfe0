package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/nftproxy/nftproxy/test/lab"
)

const servicesPath, slicesPath = "/api/v1/services", "/apis/discovery.k8s.io/v1/endpointslices"

// floors measures what no proxy can beat: downloading the objects, a watch
// seeing an update, and connecting straight to pods.
func (tr *trial) floors() {
	tr.join()
	tr.repeat(starts, tr.download)
	tr.watchChanges()
	tr.watchServices()
	tr.connect(direct(tr.load.sample()))
}

// direct points each target at one of its endpoints.
func direct(targets []target) []target {
	for i, t := range targets {
		targets[i].to = t.pool[0].IP.At(lab.IPv4, endpointPort)
	}
	return targets
}

// newClient has a connection of its own from the node, and a proxy's rights.
func (tr *trial) newClient() *http.Client {
	config, err := clientcmd.BuildConfigFromFlags("", tr.api.Kubeconfig)
	check(tr.t, err)
	config.Dial, config.DisableCompression, config.Timeout = tr.net.node.DialContext, true, tr.limit
	client, err := rest.HTTPClientFor(config)
	check(tr.t, err)
	return client
}

func (tr *trial) get(client *http.Client, path string) (io.ReadCloser, error) {
	request, err := http.NewRequest(http.MethodGet, tr.api.URL+path, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", runtime.ContentTypeProtobuf)
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, fmt.Errorf("GET %s: %s", path, response.Status)
	}
	return response.Body, nil
}

func (tr *trial) download() {
	awaitCalm(tr.t, tr.calm)
	client, start := tr.newClient(), time.Now()
	var lists errgroup.Group
	for _, path := range []string{servicesPath, slicesPath} {
		lists.Go(func() error {
			body, err := tr.get(client, path+"?resourceVersion=0")
			if err != nil {
				return err
			}
			defer body.Close()
			_, err = io.Copy(io.Discard, body)
			return err
		})
	}
	check(tr.t, lists.Wait())
	tr.note(coldStart, time.Since(start).Seconds())
}

func (tr *trial) watchChanges() {
	events := tr.watch(slicesPath)
	defer events.Close()
	tr.repeat(changes, func() {
		tr.note(quietChange, tr.timeEvent(events, tr.api.Apply, tr.load.replace(tr.load.canaries[0])))
	})
}

func (tr *trial) watchServices() {
	events := tr.watch(servicesPath)
	defer events.Close()
	tr.repeat(lifecycles, func() {
		tr.note(addService, tr.timeEvent(events, tr.api.Apply, tr.load.guest.Object()))
		tr.note(deleteService, tr.timeEvent(events, tr.api.Delete, tr.load.guest.Object()))
	})
}

// watch returns the events of a resource from now on.
func (tr *trial) watch(path string) io.ReadCloser {
	var list metav1.List
	tr.api.Read(path+"?limit=1", &list)
	events, err := tr.get(tr.newClient(), path+"?watch=true&resourceVersion="+list.ResourceVersion)
	check(tr.t, err)
	return events
}

// timeEvent returns the seconds from just before an API request until the next event.
func (tr *trial) timeEvent(events io.Reader, write func(...lab.Object), o lab.Object) float64 {
	time.Sleep(quietSpell)
	var request sync.WaitGroup
	defer request.Wait()
	start := time.Now()
	request.Go(func() { write(o) })
	var size uint32
	check(tr.t, binary.Read(events, binary.BigEndian, &size))
	_, err := io.CopyN(io.Discard, events, int64(size))
	check(tr.t, err)
	return time.Since(start).Seconds()
}
