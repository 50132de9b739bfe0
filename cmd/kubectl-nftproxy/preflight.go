package main

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"
	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/compare"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/preflight"
)

func newPreflightCommand(kube *kubeFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "preflight --image IMAGE",
		Short: "Say what would block a swap from kube-proxy, and what it would change",
		Long: `Say what would block a swap from kube-proxy, and what it would change.

On each node that runs kube-proxy, a pod of IMAGE runs "nftproxy doctor" with
kube-proxy's flags, volumes and account. It changes nothing, and is removed.`,
		Example: "  kubectl nftproxy preflight --image registry.example/team/nftproxy:v1",
		Args:    cobra.NoArgs,
	}
	s := newSurvey(cmd, kube, 2*time.Minute)
	var o preflight.Options
	cmd.Flags().StringVar(&o.Image, "image", "", "nftproxy's `image`")
	cmd.Flags().StringSliceVar(&o.PullSecrets, "image-pull-secret", nil, "the `name` of a Secret to pull it with")
	cmd.RunE = func(*cobra.Command, []string) error {
		if o.Image == "" {
			return errors.New("preflight needs --image, the image of nftproxy to swap in")
		}
		o.Command = s.command("doctor")
		o.Timeout = s.timeout
		return s.run(askPreflight(o))
	}
	return cmd
}

func askPreflight(o preflight.Options) question {
	return func(ctx context.Context, client *cluster.Client, node cluster.Node) compare.Answer {
		for i, pod := range node.Pods {
			if err := cluster.CheckRunning(pod); err != nil {
				if i > 0 {
					break // nftproxy runs in an earlier pod, and this one is starting or ending in an upgrade
				}
				return compare.Failed(err)
			}
			isKubeProxy, err := client.RunsKubeProxy(ctx, pod)
			if err != nil {
				return compare.Failed(err)
			}
			if isKubeProxy {
				return runDoctor(ctx, client, pod, o)
			}
		}
		return compare.Skipped("nftproxy runs here already")
	}
}

func runDoctor(ctx context.Context, client *cluster.Client, kubeProxy *v1.Pod, o preflight.Options) compare.Answer {
	pod, err := preflight.Pod(kubeProxy, o)
	if err != nil {
		return compare.Failed(err)
	}
	pod, log, err := client.Run(ctx, pod)
	if err != nil {
		return compare.Failed(err)
	}
	answer := compare.Parse(log, nil)
	answer.Blocker = preflight.Blocker(pod)
	answer.Good = answer.Good && answer.Blocker == ""
	return answer
}
