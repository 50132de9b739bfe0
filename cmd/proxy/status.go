package main

import (
	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
)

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
	out := cli.AddOutputFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		s, err := query.DaemonStatus.Ask(cmd.Context(), struct{}{})
		if err != nil {
			return err
		}
		return out.Write(cmd, s, s.Ready)
	}
	return cmd
}
