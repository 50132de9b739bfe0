package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
)

func newFlowsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows [TARGET]",
		Short: "Sum up this node's live connections by Service and endpoint",
		Long: `Sum up the connections that this node has sent to Services, by endpoint. It marks
endpoints that do not answer, and pods that have left and still hold connections.

TARGET is as for explain. The exit status is 2 if no Service has it.`,
		Example: `  nftproxy flows
  nftproxy flows default/web -o json`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeTarget(nil),
	}
	out := cli.AddOutputFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		r, err := query.Flows.Ask(cmd.Context(), strings.Join(args, ""))
		if err != nil {
			return err
		}
		return out.Write(cmd, r, !r.Unknown)
	}
	return cmd
}
