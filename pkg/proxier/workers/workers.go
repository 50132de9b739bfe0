// Package workers defines what acts on a commit once it is in the kernel. Each folder below it is one worker, except
// liveness, which has the probes that deadnodes and gone share.
//
// Workers run after the rules are written. If they ran first, a health check could draw traffic to an endpoint
// that has no rule yet. And a UDP client whose conntrack entry was deleted could meet the old rules, and get the
// dead pod again.
package workers

import (
	"context"
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// Commit is what the sync loop publishes. Nothing in it is ever modified.
type Commit struct {
	// Changes holds the Services that changed. The first commit has them all.
	Changes []ruleset.Change
	// Settings is the same pointer for as long as the settings stay the same.
	Settings *ruleset.Settings
	// Addresses are the host's, sorted.
	Addresses []netip.Addr
	// Generation is the suffix of the installed chains' and sets' names.
	Generation int
	// Full is set if all rules were written anew.
	Full bool
}

// Worker keeps something outside the nftables rules in line with them.
type Worker interface {
	// Apply is called on the sync loop, for every commit in order, and before
	// the health port shows that commit. It should leave slow work to Run.
	Apply(*Commit)
	// Run works until ctx ends, and then frees what the worker holds. Listening ports are the exception: they stay
	// open so that an upgrade can hand them to the new process.
	Run(context.Context)
}

// Warn reports a problem to a Service's owner. It may be called from any
// goroutine, and does not block.
type Warn func(service model.Name, problem model.Problem)
