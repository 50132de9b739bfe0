package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/nftproxy/nftproxy/test/lab"
)

const servicesPath, slicesPath = "/api/v1/services", "/apis/discovery.k8s.io/v1/endpointslices"

// floors measures what no proxy can beat: downloading the objects, and a watch seeing each kind of change.
func (tr *trial) floors() {
	awaitCalm(tr.t, tr.calm)
	tr.repeat(starts, tr.download)
	tr.changeAll(tr.timeEvent)
}

// newClient has a connection of its own from the node, and a proxy's rights.
func (tr *trial) newClient() *http.Client {
	config, err := clientcmd.BuildConfigFromFlags("", tr.api.Kubeconfig)
	lab.Must(tr.t, err)
	config.Dial, config.DisableCompression, config.Timeout = tr.net.node.DialContext, true, tr.limit
	client, err := rest.HTTPClientFor(config)
	lab.Must(tr.t, err)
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
	lab.Must(tr.t, lists.Wait())
	tr.note(coldStart, time.Since(start).Seconds())
}

// timeEvent measures from just before an API request until a watch has the first event.
func (tr *trial) timeEvent(c change) {
	path := slicesPath
	if _, ok := c.object.(*v1.Service); ok {
		path = servicesPath
	}
	var list metav1.List
	tr.api.Read(path+"?limit=1", &list)
	events, err := tr.get(tr.newClient(), path+"?watch=true&resourceVersion="+list.ResourceVersion)
	lab.Must(tr.t, err)
	defer events.Close()
	time.Sleep(tr.quietSpell())

	var request sync.WaitGroup
	defer request.Wait()
	start := time.Now()
	request.Go(func() { c.write(c.object) })
	var size uint32
	lab.Must(tr.t, binary.Read(events, binary.BigEndian, &size))
	_, err = io.CopyN(io.Discard, events, int64(size))
	lab.Must(tr.t, err)
	tr.note(c.figure, time.Since(start).Seconds())
}
