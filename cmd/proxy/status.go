package main

import (
	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
)

// askDaemon reaches the daemon of this network namespace.
var askDaemon = query.Client(instance.Dial)

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show how the daemon is doing",
		Long: `Show how this network namespace's daemon is doing, and which Services have problems.

The exit status is 2 if it is not ready.`,
		Example: `  nftproxy status
  kubectl exec -n kube-system POD -- nftproxy status -o json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	out := addOutputFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		s, err := askDaemon.Status(cmd.Context())
		if err != nil {
			return err
		}
		return out.write(cmd, s, s.Ready)
	}
	return cmd
}
