package traffic

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestANewAffinityTimeoutAppliesFromEachClientsNextConnection(t *testing.T) {
	r := lab.NewRig(t)
	const short = 3 * time.Second
	lengthened, shortened := lab.NewService(1, r.A, r.B), lab.NewService(2, r.A, r.B)
	lengthened.AffinitySeconds, shortened.AffinitySeconds = 20, 600
	r.Apply(lengthened, shortened)
	r.Start()
	kept, lost := r.Choices(lengthened), r.Choices(shortened)

	lengthened.AffinitySeconds, shortened.AffinitySeconds = 600, int32(short.Seconds())
	r.Apply(lengthened, shortened)
	r.AwaitAffinityTimeout(lengthened)
	lab.Eventually(t, "the shorter timeout", func() error {
		r.Choices(shortened)
		if left := r.AffinityRecords(shortened); len(left) > 0 && slices.Max(left) > short {
			return fmt.Errorf("the records have %v left", left)
		}
		return nil
	})
	if records := r.AffinityRecords(lengthened); len(records) != len(kept) {
		t.Errorf("%d of %d records are left", len(records), len(kept))
	}
	lab.Eventually(t, "the records to expire", func() error {
		if left := r.AffinityRecords(shortened); len(left) > 0 {
			return fmt.Errorf("they have %v left", left)
		}
		return nil
	})
	r.WantChoices("with a longer timeout", kept, lengthened)
	if maps.Equal(lost, r.Choices(shortened)) {
		t.Error("no client moved after the shorter timeout")
	}
}

// So many timeouts are spread over chains of their own.
func TestEachOfManyAffinityTimeoutsIsKept(t *testing.T) {
	r := lab.NewRig(t)
	var services []lab.Service
	for n := 1; n <= 40; n++ {
		s := lab.NewService(n, r.A, r.B)
		s.Ports, s.AffinitySeconds = s.Ports[:1], int32(1000*n)
		services = append(services, s)
	}
	r.Apply(services[:2]...)
	r.Start()
	check := func(services ...lab.Service) {
		t.Helper()
		r.WantChoices("at their next connection", r.Choices(services...), services...)
		for _, s := range services {
			timeout, left := time.Duration(s.AffinitySeconds)*time.Second, r.AffinityRecords(s)
			if len(left) == 0 || slices.Max(left) > timeout || slices.Min(left) <= timeout-1000*time.Second {
				t.Errorf("records with a timeout of %v have %v left", timeout, left)
			}
		}
	}

	applyAndSync(r, services...)
	check(services[0], services[17], services[39])
	if len(r.Node.Ruleset().Matching("renew-clients-31")) == 0 {
		t.Error("the timeouts share one chain")
	}
	r.Lab.AddClient("rebooted", r.Node).Run(lab.Tool(r, "nft"), "-f", r.File("saved.nft", r.Node.NFT("list ruleset")))

	for i := 2; i < len(services); i++ {
		services[i].AffinitySeconds = 0
	}
	applyAndSync(r, services...)
	check(services[1])
}

// The names of these two Services' pools have one hash.
func TestNoNameLetsOneServiceTouchAnothersAffinity(t *testing.T) {
	r := lab.NewRig(t)
	cart, login := lab.NewService(1, r.A, r.B), lab.NewService(2, r.B, r.C)
	cart.Name, cart.AffinitySeconds, login.Name, login.AffinitySeconds = "cart-jmfwjk", 60, "login-jcdvkz", 10_000
	cart.Ports, login.Ports = cart.Ports[:1], login.Ports[:1]
	r.Apply(login)
	r.Start()
	kept := r.Choices(login)
	applyAndSync(r, cart)
	check := func(when string) {
		t.Helper()
		r.WantChoices(when, r.Choices(cart), cart)
		if left := r.AffinityRecords(login); len(left) != len(kept) || slices.Min(left) < time.Hour {
			t.Errorf("%s, the records of %d clients have %v left", when, len(kept), left)
		}
		r.WantChoices(when, kept, login)
	}
	check("beside the other")
	carts := r.Choices(cart)

	// The one that came second sorts first.
	r.Proxy.Restart()
	check("after a restart")
	syncAfter(r, func() { r.Delete(login) })
	r.Proxy.Restart()
	if left := r.AffinityRecords(cart); len(left) != len(carts) || slices.Max(left) > time.Minute {
		t.Errorf("once the other has gone, the records of %d clients have %v left", len(carts), left)
	}
	r.WantChoices("once the other has gone", carts, cart)
}
