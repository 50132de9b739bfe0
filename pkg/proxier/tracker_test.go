package proxier

import (
	"fmt"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestTheRangesOfAllServiceCIDRsAreJoined(t *testing.T) {
	preview, err := NewPreview(defaultOptions(), AnyHost, func(h config.Handler) error {
		h.OnServiceCIDRUpdate("a", model.ParsePrefixes([]string{"fd00::/108", "10.96.0.0/16"}))
		h.OnServiceCIDRUpdate("same", model.ParsePrefixes([]string{"10.96.0.0/16"}))
		h.OnServiceCIDRUpdate("b", model.ParsePrefixes([]string{"10.0.0.0/24", "10.96.0.0/16"}))
		h.OnServiceCIDRUpdate("a", nil)
		for _, resource := range model.RequiredResources {
			h.OnSynced(resource)
		}
		return nil
	})
	lab.Must(t, err)
	if got, want := fmt.Sprint(preview.Host().ServiceCIDRs), "[10.0.0.0/24 10.96.0.0/16]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAnOptionalResourceStandsInForNoOther(t *testing.T) {
	_, err := NewPreview(defaultOptions(), AnyHost, func(h config.Handler) error {
		for _, resource := range []model.Resource{model.Services, model.Nodes, model.ServiceCIDRs} {
			h.OnSynced(resource)
		}
		return nil
	})
	if err == nil {
		t.Error("rules were planned before the EndpointSlices were listed")
	}
}

func TestAServiceEventCountsOnceForEachFamily(t *testing.T) {
	for _, families := range [][]model.Family{{model.IPv6}, {model.IPv4, model.IPv6}} {
		registry := prometheus.NewRegistry()
		m := metrics.New(registry, "test")
		m.SetFamilies(families...)
		tracker, service := newTracker(m, func() {}, nil), &model.Service{Name: model.Name{Name: "web"}}
		tracker.OnServiceUpdate(service)
		tracker.OnServiceUpdate(service)
		tracker.OnServiceDelete(service.Name)

		all, err := registry.Gather()
		lab.Must(t, err)
		got := 0
		for _, metric := range all {
			if metric.GetName() == "kubeproxy_sync_proxy_rules_service_changes_total" {
				got = int(metric.GetMetric()[0].GetCounter().GetValue())
			}
		}
		if want := 3 * len(families); got != want {
			t.Errorf("with %v, 3 events count as %d, want %d", families, got, want)
		}
	}
}
