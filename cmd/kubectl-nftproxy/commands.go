package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/compare"
)

const (
	execTimeout = 30 * time.Second
	targetHelp  = "TARGET is namespace/name, IP:port or a NodePort; the last two may end in /udp, /tcp or /sctp."
)

func newStatusCommand(kube *kubeFlags) *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show how the daemons are doing", Args: cobra.NoArgs}
	relay(cmd, kube)
	return cmd
}

func newDoctorCommand(kube *kubeFlags) *cobra.Command {
	cmd := &cobra.Command{Use: "doctor", Short: "Check that the nodes are fit to run the proxy", Args: cobra.NoArgs}
	relay(cmd, kube)
	return cmd
}

func newExplainCommand(kube *kubeFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain TARGET",
		Short: "Say what the nodes do with a Service's connections, and why",
		Long:  "Say what the nodes do with a Service's connections, and why.\n\n" + targetHelp,
		Example: `  kubectl nftproxy explain default/web --probe
  kubectl nftproxy explain 10.96.0.10:53/udp --from 10.244.1.7 --node node-1`,
		Args: cli.OneTarget,
	}
	cmd.Flags().IP("from", nil, "the client's `IP` (default: a pod, the node and an outsider)")
	cmd.Flags().Bool("probe", false, "connect to each endpoint from each node")
	relay(cmd, kube, "from", "probe")
	return cmd
}

func newFlowsCommand(kube *kubeFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows [TARGET]",
		Short: "Sum up live connections by Service and endpoint",
		Long: `Sum up live connections by Service and endpoint. Nodes agree if they find the same
endpoints silent or gone. The counts are one node's; -o json has every node's.

` + targetHelp,
		Args: cobra.MaximumNArgs(1),
	}
	relay(cmd, kube)
	return cmd
}

// relay makes cmd run the command of the same name on the nodes, with its arguments and the named flags.
func relay(cmd *cobra.Command, kube *kubeFlags, flags ...string) {
	s := newSurvey(cmd, kube, execTimeout)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		command := s.command(cmd.Name())
		for _, name := range flags {
			if flag := cmd.Flag(name); flag.Changed {
				command = append(command, "--"+name+"="+flag.Value.String())
			}
		}
		return s.run(askProxy(slices.Concat(command, []string{"--"}, args)))
	}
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
		// If this fails too, the first error says more.
		if isKubeProxy, _ := client.RunsKubeProxy(ctx, pod); isKubeProxy {
			return compare.Skipped("kube-proxy runs here")
		}
		return answer
	}
}

func newTraceCommand(kube *kubeFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace TARGET (--pod POD | --node NODE)",
		Short: "Follow real connections through a node's rules",
		Long:  "Follow real connections through every table of one node, and say where each went or stopped.\n\n" + targetHelp,
		Example: `  kubectl nftproxy trace default/web --pod shop/frontend-7d4b9
  kubectl nftproxy trace 30080 --node node-1 --from 203.0.113.7 --for 30s`,
		Args: cli.OneTarget,
	}
	s := newSurvey(cmd, kube, execTimeout)
	pod := cmd.Flags().String("pod", "", "the client, as `[namespace/]name`; it sets --node and --from")
	from := cmd.Flags().StringSlice("from", nil, "follow only the client of this `IP`")
	duration := cmd.Flags().Duration("for", 10*time.Second, "how long to watch")
	cmd.RunE = func(_ *cobra.Command, args []string) (err error) {
		switch {
		case *pod == "" && s.scope.Node == "":
			return errors.New("trace needs --pod, the client, or --node")
		case *pod != "" && (s.scope.Node != "" || *from != nil):
			return errors.New("--pod takes the place of --node and --from")
		case *pod != "":
			s.scope.Node, *from, err = locate(cmd.Context(), kube, *pod)
			if err != nil {
				return fmt.Errorf("--pod: %w", err)
			}
		}
		command := append(s.command("trace"), "--for="+duration.String())
		if len(*from) > 0 {
			command = append(command, "--from="+strings.Join(*from, ","))
		}
		s.timeout += max(*duration, 0)
		return s.run(askProxy(append(command, "--", args[0])))
	}
	return cmd
}

// locate finds a pod's node and addresses. A bare name is in the context's namespace, as for kubectl.
func locate(ctx context.Context, kube *kubeFlags, name string) (node string, ips []string, err error) {
	client, err := kube.client()
	if err != nil {
		return "", nil, err
	}
	namespace, podName, qualified := strings.Cut(name, "/")
	if !qualified {
		podName = name
		namespace, err = kube.contextNamespace()
		if err != nil {
			return "", nil, err
		}
	}
	pod, err := client.Pod(ctx, namespace, podName)
	if err != nil {
		return "", nil, fmt.Errorf("in namespace %s: %w", namespace, err)
	}
	for _, ip := range pod.Status.PodIPs {
		ips = append(ips, ip.IP)
	}
	if len(ips) == 0 {
		return "", nil, fmt.Errorf("pod %s/%s has no IP yet", namespace, podName)
	}
	return pod.Spec.NodeName, ips, nil
}
