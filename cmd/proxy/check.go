package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/cmd/proxy/internal/daemon"
)

// checkTimeout is less than the 5 s that the shipped probes allow.
const checkTimeout = 4 * time.Second

func newCheckCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "check ready|live",
		Short: "Answer the kubelet's probe for this container's daemon",
		Long: `Say whether the daemon of this container is ready, or live. Unlike /readyz and /livez, this is
never answered by the pod that this one replaces, nor by a kube-proxy that it waits for.

The exit status is 2 if it is not.`,
		Example:   "  nftproxy check ready",
		ValidArgs: []string{"ready", "live"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), checkTimeout)
			defer cancel()
			health, err := daemon.Check(ctx)
			switch asked := args[0]; {
			case err != nil:
				return err
			case asked == "ready" && !health.Ready, asked == "live" && !health.Live:
				fmt.Fprintf(cmd.OutOrStdout(), "not %s; this container's log says why\n", asked)
				return cli.ErrBadNews
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), args[0])
			return err
		},
	}
}
