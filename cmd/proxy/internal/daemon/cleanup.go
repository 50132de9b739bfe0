package daemon

import (
	"context"
	"errors"
	"fmt"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/ipvsaddr"
)

// Cleanup removes the rules, routes and IPVS services of nftproxy and of kube-proxy. It refuses while either runs.
func Cleanup(ctx context.Context, o *options.Options) error {
	var lock instance.Lock
	defer lock.Release()
	if err := lock.TryAcquire(); err != nil {
		return fmt.Errorf("nothing was removed: %w; stop it first", err)
	}
	other, err := migrate.FindKubeProxy(ctx, serverPorts(o)...)
	if err != nil {
		return err
	}
	if other != nil {
		return fmt.Errorf("nothing was removed: %s; stop it first", other)
	}
	conn, err := nft.Open()
	if err != nil {
		return err
	}
	defer conn.Close()
	// The kernel does not delete a chain that a rule jumps to. Some of the firewall worker's chains jump to
	// kube-proxy's leftover chains, and those jump to another of the worker's. So the worker's chains are removed
	// both before and after the leftovers.
	if err := firewall.Remove(ctx, model.Families[:]...); err != nil {
		return errors.Join(err, conn.Cleanup())
	}
	return errors.Join(conn.Cleanup(), ipvsaddr.RemoveRoutes(), migrate.Remove(ctx, o.IPVSExcludeCIDRs),
		firewall.Remove(ctx, model.Families[:]...))
}
