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

// Cleanup removes everything of ours and of kube-proxy's.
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
	// Some of the fixed chains lead to kube-proxy's leftovers, and those lead to another, so there are two rounds.
	if err := firewall.Remove(ctx, model.Families[:]...); err != nil {
		return errors.Join(err, conn.Cleanup())
	}
	return errors.Join(conn.Cleanup(), ipvsaddr.RemoveRoutes(), migrate.Remove(ctx, o.IPVSExcludeCIDRs),
		firewall.Remove(ctx, model.Families[:]...))
}
