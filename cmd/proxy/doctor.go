package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
)

func newDoctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that this node is fit to run the proxy",
		Long: `Check that this node is fit to run the proxy, and say how to fix what is not.
It needs no daemon, and changes nothing.

Without flags it goes by the running daemon's configuration, or else by the
defaults. Given kube-proxy's configuration and objects, it also lists what a
swap would close or change.

The exit status is 2 if the node is unfit.`,
		Example: `  nftproxy doctor
  nftproxy doctor --config /var/lib/kube-proxy/config.conf --hostname-override node-1
  nftproxy doctor --from-files dump.yaml --proxy-mode ipvs -o json`,
		Args:              onlyEmptyArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	out, flags := cli.AddOutputFlags(cmd), addOfflineFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		r, err := runDoctor(cmd.Context(), flags)
		if err != nil {
			return err
		}
		return out.Write(cmd, r, r.Fit)
	}
	return cmd
}

func runDoctor(ctx context.Context, flags *offline) (*doctor.Report, error) {
	daemon, daemonErr := query.Doctor.Ask(ctx, struct{}{})
	if errors.Is(daemonErr, instance.ErrNoDaemon) {
		daemonErr = nil
	}
	examine := func(needs doctor.Needs) []doctor.Finding {
		return doctor.Judge(doctor.Observe(ctx, needs, daemon, daemonErr), needs)
	}
	if daemon != nil && !flags.given() {
		return doctor.NewReport("the running daemon's configuration and objects", examine(daemon.Needs)), nil
	}

	o, err := flags.Load()
	if err != nil {
		return nil, err
	}
	basis := "the default configuration"
	if flags.given() {
		basis = "the given configuration"
	}
	if !flags.given() || !namesObjects(o) {
		return doctor.NewReport(basis+"; with --kubeconfig or --from-files, Services and the swap are checked too",
			examine(doctor.NeedsOf(ctx, o, nil))), nil
	}
	preview, source, err := flags.preview(ctx, o, proxier.AnyHost)
	if err != nil {
		return nil, err
	}
	needs := doctor.NeedsOf(ctx, o, &doctor.Objects{View: preview.View, Node: source.Node})
	return doctor.NewReport(basis+" and objects", append(examine(needs), doctor.Swap(o, preview.View)...)), nil
}

// namesObjects reports whether objects can be read: o names manifests or a server, or this pod has a service account.
func namesObjects(o *options.Options) bool {
	if len(o.FromFiles) > 0 || o.Client.Kubeconfig != "" || o.Client.Master != "" {
		return true
	}
	_, err := config.NewClient(o.Client)
	return err == nil
}
