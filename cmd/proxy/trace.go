package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/cmd/inspect/trace"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

func newTraceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace (TARGET | --invalid)",
		Short: "Follow real connections through this node, and say where they stop",
		Long: `Follow real connections through every table on this node, and say where each
went or stopped. It sends nothing itself, so have a client connect meanwhile.

TARGET is as for explain, or any other IP or IP:port, such as a pod's. At most
20 connections a second are traced in each IP family. Nothing is left behind.

The exit status is 2 unless there were connections, and all were answered.`,
		Example: `  nftproxy trace default/web
  nftproxy trace 10.96.0.10:53/udp --from 10.244.1.7 --for 30s`,
		Args:              cli.TargetOrInvalid,
		ValidArgsFunction: completeTarget(nil),
	}
	var q trace.Query
	invalid := cli.AddInvalidFlag(cmd)
	from := cmd.Flags().StringSlice("from", nil, "the clients' `IPs` (default: all)")
	cmd.Flags().DurationVar(&q.For, "for", 10*time.Second, "how long to trace; Ctrl-C ends it sooner")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("from", cobra.NoFileCompletions))
	out := cli.AddOutputFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		for _, text := range *from {
			client, ok := model.ParseAddr(text)
			if !ok {
				return fmt.Errorf("--from: %q is not an IP address", text)
			}
			q.From = append(q.From, client)
		}
		var r *journey.Report
		var err error
		if *invalid {
			r, err = traceInvalid(cmd.Context(), q)
		} else {
			r, err = runTrace(cmd.Context(), explain.Query{Target: args[0], Traffic: true}, q)
		}
		if err != nil {
			return err
		}
		return out.Write(cmd, r, r.Good())
	}
	return cmd
}

func traceInvalid(ctx context.Context, q trace.Query) (*journey.Report, error) {
	if err := host.CheckAccess(); err != nil {
		return nil, err
	}
	var node string
	if status, err := query.DaemonStatus.Ask(ctx, struct{}{}); err == nil { // a trace also works with no daemon
		node = status.Node
	}
	r, err := trace.Run(ctx, q, runningDaemon(ctx, node, nil))
	if err != nil {
		return nil, err
	}
	r.Target = journey.AnyInvalid
	return r, nil
}

func runTrace(ctx context.Context, target explain.Query, q trace.Query) (*journey.Report, error) {
	if err := errors.Join(target.Check(), host.CheckAccess()); err != nil {
		return nil, err
	}
	q.Frontends = target.Frontends()
	plan, err := query.Explain.Ask(ctx, target)
	if errors.Is(err, instance.ErrNoDaemon) && len(q.Frontends) > 0 {
		plan, err = new(explain.Report), nil // an address can be traced beside any proxy
	}
	if err != nil {
		return nil, err
	}
	if len(q.Frontends) == 0 {
		for f := range plan.Owners() {
			q.Frontends = append(q.Frontends, f)
		}
	}
	if len(q.Frontends) == 0 {
		return nil, fmt.Errorf("%q has no address to trace; nftproxy explain says why", target.Target)
	}
	r, err := trace.Run(ctx, q, runningDaemon(ctx, plan.Node, trace.Accounts(plan)))
	if err != nil {
		return nil, err
	}
	r.Target = target.Target
	return r, nil
}

func runningDaemon(ctx context.Context, node string, accounts map[model.Frontend]trace.Account) trace.Daemon {
	// Ctrl-C cancels ctx to end the tracing, but the report that follows still needs the daemon's answers.
	ctx = context.WithoutCancel(ctx)
	return trace.Daemon{
		Node:     node,
		Accounts: accounts,
		Nodes:    findNode(ctx),
		Explain:  func(q explain.Query) (*explain.Report, error) { return query.Explain.Ask(ctx, q) },
	}
}
