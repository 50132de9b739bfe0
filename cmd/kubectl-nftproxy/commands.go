package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/compare"
)

const execTimeout = 30 * time.Second

func newStatusCommand(kube *kubeFlags) *cobra.Command {
	return relay(kube, &cobra.Command{Use: "status", Short: "Show how the daemons are doing", Args: cobra.NoArgs})
}

func newDoctorCommand(kube *kubeFlags) *cobra.Command {
	return relay(kube, &cobra.Command{Use: "doctor", Short: "Check that the nodes are fit to run the proxy", Args: cobra.NoArgs})
}

func newFlowsCommand(kube *kubeFlags) *cobra.Command {
	return relay(kube, &cobra.Command{
		Use:   "flows [TARGET]",
		Short: "Sum up live connections by Service and endpoint",
		Long: `Sum up live connections by Service and endpoint. Nodes agree if they find the same
endpoints silent or gone. The counts are one node's; -o json has every node's.

` + target.Help,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: kube.completeService,
	})
}

// relay makes cmd run the command of the same name on the nodes, with its target if it has one.
func relay(kube *kubeFlags, cmd *cobra.Command) *cobra.Command {
	s := newSurvey(cmd, kube, execTimeout)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		command := s.command(cmd.Name())
		for _, text := range args {
			t, err := kube.target(text)
			if err != nil {
				return err
			}
			command = append(command, "--", t.String())
		}
		return s.run(askProxy(command))
	}
	return cmd
}

// askProxy runs a command in a node's proxy pod.
func askProxy(command []string) question {
	return func(ctx context.Context, client *cluster.Client, node cluster.Node) compare.Answer {
		pod := node.Pods[0]
		if err := cluster.CheckRunning(pod); err != nil {
			return compare.Failed(err)
		}
		answer := compare.Parse(client.Exec(ctx, pod, command...))
		if answer.Error == "" {
			return answer
		}
		// During a swap, the pod may still run kube-proxy, which has no such command. That is no fault of the node. If
		// this check fails too, the first error is the more useful one.
		if isKubeProxy, _ := client.RunsKubeProxy(ctx, pod); isKubeProxy {
			return compare.Skipped("kube-proxy runs here")
		}
		return answer
	}
}
