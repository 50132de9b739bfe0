package proxier

import (
	"fmt"
	"testing"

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
