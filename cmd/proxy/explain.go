package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

func newExplainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain TARGET",
		Short: "Say what this node does with a Service's connections, and why",
		Long: `Say what this node does with connections to a Service, and why.

` + target.Help + `

The answer comes from this network namespace's daemon, and is checked against
the kernel. Given any of the daemon's flags, it comes from the objects instead,
and needs no privileges.

Endpoints whose connections go unanswered lower the verdict. Only --probe finds
endpoints that refuse, lose packets, get no large ones, or fail DNS queries.

The exit status is 2 if the verdict is FAILING, or no Service has the target.`,
		Example: `  nftproxy explain kube-system/kube-dns
  nftproxy explain 10.96.0.10:53/udp --from 10.244.1.7
  nftproxy explain default/web --probe
  nftproxy explain 30080 -o json
  kubectl get -A -o yaml services,endpointslices,nodes > dump.yaml
  nftproxy explain default/web --from-files dump.yaml --hostname-override node-1`,
		Args: cli.OneTarget,
	}
	from := cmd.Flags().String("from", "", "the client's `IP` (default: a pod, the node and an outsider)")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("from", cobra.NoFileCompletions))
	probe := cmd.Flags().Bool("probe", false, "connect to each endpoint from this node")
	out, flags := cli.AddOutputFlags(cmd), addOfflineFlags(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client, ok := model.ParseAddr(*from)
		if !ok && *from != "" {
			return fmt.Errorf("--from: %q is not an IP address", *from)
		}
		r, err := runExplain(cmd.Context(), flags, explain.Query{Target: args[0], From: client, Traffic: true}, *probe)
		if err != nil {
			return err
		}
		return out.Write(cmd, r, r.Good())
	}
	cmd.ValidArgsFunction = completeTarget(flags)
	return cmd
}

func runExplain(ctx context.Context, flags *offline, q explain.Query, probe bool) (*explain.Report, error) {
	if err := q.Check(); err != nil {
		return nil, err
	}
	switch {
	case flags.given() && probe:
		return nil, errors.New("--probe connects from a node, so it needs the daemon, and none of its flags")
	case flags.given():
		return explainOffline(ctx, flags, q)
	}
	r, err := query.Explain.Ask(ctx, q)
	if errors.Is(err, instance.ErrNoDaemon) {
		err = fmt.Errorf("%w; --from-files or --kubeconfig explains without one", err)
	}
	if err != nil {
		return nil, err
	}
	// These steps run in this process, so that the daemon neither connects to pods nor reads other programs' rules
	// into its memory.
	r.FindInterceptions()
	if probe {
		r.Probe(ctx, findNode(ctx))
	}
	r.Weigh()
	return r, ctx.Err()
}

// findNode asks the daemon for each Node at most once. Errors are ignored: the report then shows an address without
// the name of its Node.
func findNode(ctx context.Context) explain.NodeFinder {
	known := map[string]*model.Node{}
	return func(name string) *model.Node {
		if _, asked := known[name]; !asked {
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			known[name], _ = query.Node.Ask(ctx, name)
		}
		return known[name]
	}
}

func explainOffline(ctx context.Context, flags *offline, q explain.Query) (*explain.Report, error) {
	preview, source, err := flags.load(ctx)
	if err != nil {
		return nil, err
	}
	r, err := explain.Explain(preview.View, nil, q)
	if err != nil {
		return nil, err
	}
	r.AddTraffic(ctx, nil, source.Describe)
	r.Weigh()
	return r, nil
}

// completeTarget offers the names of Services. flags is nil for a command that needs the daemon.
func completeTarget(flags *offline) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return completeService(cmd.Context(), flags, typed), cobra.ShellCompDirectiveNoFileComp
	}
}

// completeService offers nothing when the names cannot be had.
func completeService(ctx context.Context, flags *offline, typed string) (matches []string) {
	var names []model.Name
	if flags == nil || !flags.given() {
		names, _ = query.Services.Ask(ctx, struct{}{})
	} else if preview, _, err := flags.load(ctx); err == nil {
		names = preview.Names(nil)
	}
	// Some shells evaluate a completion, and a name from a manifest can hold any character. Offer only plain names.
	odd := func(c rune) bool { return !strings.ContainsRune("abcdefghijklmnopqrstuvwxyz0123456789-/", c) }
	for _, name := range names {
		if text := name.String(); strings.HasPrefix(text, typed) && !strings.ContainsFunc(text, odd) {
			matches = append(matches, text)
		}
	}
	return matches
}
