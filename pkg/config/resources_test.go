package config

import (
	"bytes"
	"fmt"
	"math/rand"
	"reflect"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/randfill"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/config/internal/recorder"
	"github.com/nftproxy/nftproxy/pkg/config/wire"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

func pick[T any](c randfill.Continue, from ...T) T { return from[c.Intn(len(from))] }

// plausible fills every field of an object, often with values that conversion acts on.
func plausible() *randfill.Filler {
	return randfill.New().RandSource(rand.NewSource(1)).NilChance(0.2).NumElements(1, 3).Funcs(
		func(s *string, c randfill.Continue) {
			*s = pick(c, "", "name", "true", "source-hash", "2026-01-02T03:04:05Z", "10.0.0.0/8", "fd00::1", fmt.Sprint("10.0.0.", c.Intn(256)))
		},
		func(m *map[string]string, c randfill.Continue) {
			*m = map[string]string{}
			for range c.Intn(6) {
				var value string
				c.Fill(&value)
				(*m)[pick(c, "other", model.ProxyNameLabel, model.BalanceAnnotation, model.MetricsAnnotation,
					discoveryv1.LabelServiceName, v1.IsHeadlessService, v1.EndpointsLastChangeTriggerTime)] = value
			}
		},
		func(n *int32, c randfill.Continue) { *n = c.Int31n(70000) },
		func(t *metav1.Time, c randfill.Continue) { t.Time = time.Unix(c.Int63n(1<<31), 0) },
		func(v *v1.Protocol, c randfill.Continue) { *v = pick(c, v1.ProtocolTCP, v1.ProtocolUDP, "other") },
		func(v *v1.ServiceType, c randfill.Continue) { *v = pick(c, v1.ServiceTypeLoadBalancer, "other") },
		func(v *v1.ServiceAffinity, c randfill.Continue) { *v = pick(c, v1.ServiceAffinityClientIP, "other") },
		func(v *v1.ServiceExternalTrafficPolicy, _ randfill.Continue) { *v = "Local" },
		func(v *discoveryv1.AddressType, c randfill.Continue) {
			*v = pick(c, discoveryv1.AddressTypeIPv4, "IPv6")
		},
	)
}

// This fails if conversion reads a field that decoding leaves out, or if one
// object shows through in the next.
func TestPartialDecodingLosesNothing(t *testing.T) {
	format, err := wire.For(runtime.ContentTypeProtobuf)
	check(t, err)
	fill, h := plausible(), recorder.New()
	serviceResource, sliceResource := services(h), endpointSlices(h)
	deliver := func(r resource, in interface{ Marshal() ([]byte, error) }) model.Name {
		raw, err := in.Marshal()
		check(t, err)
		o, err := r.decode(format, raw)
		check(t, err)
		o.deliver()
		return o.name
	}
	for range 2000 {
		var svc v1.Service
		var slice discoveryv1.EndpointSlice
		fill.Fill(&svc)
		fill.Fill(&slice)
		serviceName, sliceName := deliver(serviceResource, &svc), deliver(sliceResource, &slice)
		state := h.State()
		if got, want := state.Services[serviceName], convert.Service(&svc); !reflect.DeepEqual(got, want) {
			t.Fatalf("got  %+v\nwant %+v", got, want)
		}
		if got, want := state.Slices[sliceName], convert.EndpointSlice(&slice); !reflect.DeepEqual(got, want) {
			t.Fatalf("got  %+v\nwant %+v", got, want)
		}
	}
}

// BenchmarkEvent measures the way from a watch event's bytes to the handler.
func BenchmarkEvent(b *testing.B) {
	format, err := wire.For(runtime.ContentTypeProtobuf)
	check(b, err)
	slice := discoveryv1.EndpointSlice{ObjectMeta: meta("web-1", "1"), AddressType: discoveryv1.AddressTypeIPv4}
	slice.Labels = map[string]string{discoveryv1.LabelServiceName: "web"}
	for i := range 50 {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			Addresses:  []string{fmt.Sprint("10.244.0.", i)},
			Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
			TargetRef:  &v1.ObjectReference{Kind: "Pod", Namespace: "ns", Name: fmt.Sprint("web-", i)},
			NodeName:   new(fmt.Sprint("node-", i)), Zone: new("zone"),
		})
	}
	raw, err := slice.Marshal()
	check(b, err)
	h := recorder.New()
	m := newMirror(nil, endpointSlices(h), h, defaultTiming)
	m.replace(map[model.Name]uint64{}, nil)
	for b.Loop() {
		check(b, m.apply(format, watch.Modified, bytes.Clone(raw)))
	}
}
