// Balancer stands in for a cloud's load balancer. It gives each LoadBalancer Service of the LoadBalancers specs an
// address, and routes that to the nodes that pass their health check.
//
//	balancer API-URL SOURCE-IP NODE-IP...    (the URL is that of "kubectl proxy")
package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"
)

const proxyHealthPort = 10256

var (
	apiClient    = http.Client{Timeout: time.Minute}
	healthClient = http.Client{Timeout: 2 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}

	// Specs in other namespaces write the status themselves.
	balancedNamespaces = regexp.MustCompile(`^(loadbalancers|esipp)-`)
)

type service struct {
	Metadata struct{ Namespace, Name string }
	Spec     struct {
		ClusterIP, SessionAffinity string
		HealthCheckNodePort        int
	}
	Status struct {
		LoadBalancer struct{ Ingress []struct{ IP string } }
	}
}

// address is as unique as the ClusterIP that it is made from.
func (s service) address() string {
	return strings.Replace(s.Spec.ClusterIP, "10.96.", "198.18.", 1)
}

type balancer struct {
	api, source string
	nodes       []string
	routes      map[string][]string // next hops by address
}

func main() {
	if len(os.Args) < 4 {
		log.Fatal("usage: balancer API-URL SOURCE-IP NODE-IP...")
	}
	b := balancer{api: os.Args[1], source: os.Args[2], nodes: os.Args[3:], routes: map[string][]string{}}
	for range time.Tick(500 * time.Millisecond) {
		if err := b.sync(); err != nil {
			log.Print(err)
		}
	}
}

func (b balancer) sync() error {
	response, err := apiClient.Get(b.api + "/api/v1/services?fieldSelector=spec.type=LoadBalancer")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	var list struct{ Items []service }
	if err := json.NewDecoder(response.Body).Decode(&list); err != nil {
		return fmt.Errorf("list Services: %w", err)
	}
	var errs []error
	for _, s := range list.Items {
		if balancedNamespaces.MatchString(s.Metadata.Namespace) {
			errs = append(errs, b.route(s), b.publish(s))
		}
	}
	return errors.Join(errs...)
}

func (b balancer) route(s service) error {
	hops := b.nextHops(s)
	if slices.Equal(hops, b.routes[s.address()]) {
		return nil
	}
	args := []string{"route", "replace", s.address(), "src", b.source}
	for _, node := range hops {
		args = append(args, "nexthop", "via", node)
	}
	if output, err := exec.Command("ip", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("route %s: %w: %s", s.address(), err, output)
	}
	b.routes[s.address()] = hops
	log.Printf("%s/%s at %s goes to %s", s.Metadata.Namespace, s.Metadata.Name, s.address(), hops)
	return nil
}

func (b balancer) nextHops(s service) []string {
	var hops []string
	for _, node := range b.nodes {
		if healthy(node, cmp.Or(s.Spec.HealthCheckNodePort, proxyHealthPort)) {
			hops = append(hops, node)
		}
	}
	switch {
	case len(hops) == 0:
		return b.nodes[:1] // The specs expect a node's refusal.
	case s.Spec.SessionAffinity == "ClientIP":
		return hops[:1] // Each node keeps its own affinity.
	}
	return hops
}

func healthy(node string, port int) bool {
	response, err := healthClient.Get(fmt.Sprintf("http://%s:%d/healthz", node, port))
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}

func (b balancer) publish(s service) error {
	if len(s.Status.LoadBalancer.Ingress) > 0 {
		return nil
	}
	url := fmt.Sprintf("%s/api/v1/namespaces/%s/services/%s/status", b.api, s.Metadata.Namespace, s.Metadata.Name)
	patch := fmt.Sprintf(`{"status": {"loadBalancer": {"ingress": [{"ip": %q}]}}}`, s.address())
	request, err := http.NewRequest(http.MethodPatch, url, strings.NewReader(patch))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/merge-patch+json")
	response, err := apiClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("patch %s: %s", url, response.Status)
	}
	return nil
}
