package probe

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// exchange sends a datagram up to tries times, until accept returns true for an answer. The tries share the timeout.
func exchange(ctx context.Context, to netip.AddrPort, request []byte, tries int, accept func([]byte) bool) Result {
	c, err := open(to, model.UDP)
	if err != nil {
		return Result{}
	}
	defer c.Close()
	if err := c.connect(ctx); err != nil {
		return c.failure(err)
	}
	try := func() error {
		ctx, cancel := context.WithTimeout(ctx, timeout/time.Duration(tries))
		defer cancel()
		if _, err := c.Sendmsg(ctx, request, nil, nil, 0); err != nil {
			return err
		}
		answer := make([]byte, 4096)
		for {
			length, _, err := c.Recvfrom(ctx, answer, 0)
			if err != nil || accept(answer[:length]) {
				return err
			}
		}
	}
	for range tries {
		err = try()
		if err == nil {
			return Result{Probe: Answered}
		}
		if !isTimeout(err) {
			break
		}
	}
	return c.failure(err)
}

// probeUDP sends an empty datagram. Most servers ignore one, so silence gives no result.
func probeUDP(ctx context.Context, to netip.AddrPort) Result {
	if r := exchange(ctx, to, nil, 1, func([]byte) bool { return true }); r.Probe != Silent {
		return r
	}
	return Result{}
}

// ServerFailure starts each entry of [Result.Unresolved] that is about a SERVFAIL answer.
const ServerFailure = "SERVFAIL"

// lookups are the queries of a DNS probe. A cluster's DNS server answers the first from its own data, and needs its
// upstream servers for the second. A server with another purpose or cluster domain may answer REFUSED or NXDOMAIN, so
// those answers are not faults.
var lookups = [...]struct {
	what string
	name string
	kind dnsmessage.Type
}{
	{"a cluster name", "kubernetes.default.svc.cluster.local.", dnsmessage.TypeA},
	{"an outside name", ".", dnsmessage.TypeNS},
}

func probeDNS(ctx context.Context, to netip.AddrPort) Result {
	const tries = 4
	var results [len(lookups)]Result
	var codes [len(lookups)]dnsmessage.RCode
	var running sync.WaitGroup
	for i, lookup := range lookups {
		query := dnsmessage.Message{
			Header:    dnsmessage.Header{ID: uint16(rand.Uint32()), RecursionDesired: true},
			Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(lookup.name), Type: lookup.kind, Class: dnsmessage.ClassINET}},
		}
		request, _ := query.Pack() // the names are valid
		running.Go(func() {
			results[i] = exchange(ctx, to, request, tries, func(answer []byte) bool {
				header, err := new(dnsmessage.Parser).Start(answer)
				codes[i] = header.RCode
				return err == nil && header.Response && header.ID == query.ID
			})
		})
	}
	running.Wait()

	// The outcome is the first query's, unless that was not answered and the second has more to say than silence.
	r := results[0]
	if r.Probe != Answered && results[1].Probe != Silent {
		r = results[1]
	}
	r.DNS = true
	for i, lookup := range lookups {
		switch {
		case r.Probe != Answered:
		case results[i].Probe != Answered:
			r.Unresolved = append(r.Unresolved, fmt.Sprintf("no answer in %v for %s (%s)", timeout, lookup.what, lookup.name))
		case codes[i] == dnsmessage.RCodeServerFailure:
			r.Unresolved = append(r.Unresolved, fmt.Sprintf("%s for %s (%s)", ServerFailure, lookup.what, lookup.name))
		}
	}
	return r
}
