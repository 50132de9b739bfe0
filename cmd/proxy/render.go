package main

import "github.com/spf13/cobra"

func newRenderCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "render",
		Short: "Print the ruleset as nft text",
		Long: `Print the rules that the daemon would load on a dual-stack host, as input for
nft -f. It needs no privileges, and does not touch the kernel.`,
		Example: `  nftproxy render --from-files manifests/ --hostname-override node-1
  nftproxy render --kubeconfig ~/.kube/config --hostname-override node-1 --cluster-cidr 10.244.0.0/16`,
		Args:              onlyEmptyArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	flags := addOfflineFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		preview, _, err := flags.load(cmd.Context())
		if err != nil {
			return err
		}
		return preview.Render(cmd.OutOrStdout())
	}
	return cmd
}
