// Command proxy is nftproxy, a Kubernetes Service proxy that programs nftables.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/cmd/proxy/internal/daemon"
	"github.com/nftproxy/nftproxy/pkg/config/logging"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
)

// version is set by the build.
var version string

// errLogged replaces an error that has been logged, so that main does not print it again.
var errLogged = errors.New("see the log")

func main() {
	version = cli.Version(version)
	os.Exit(cli.Run(newRootCommand(), func(err error) {
		if !errors.Is(err, errLogged) {
			fmt.Fprintln(os.Stderr, "nftproxy:", err)
		}
	}, os.Interrupt, syscall.SIGTERM))
}

func newRootCommand() *cobra.Command {
	flags := options.NewFlags()
	root := &cobra.Command{
		Use:   "nftproxy",
		Short: "A Kubernetes Service proxy that programs nftables",
		Long: "nftproxy makes Service addresses reach their pods on this node.\n" +
			"It takes kube-proxy's flags and configuration file.",
		Example: `  nftproxy --config=/var/lib/kube-proxy/config.conf --hostname-override=node-1
  nftproxy --kubeconfig=kubeconfig --cluster-cidr=10.244.0.0/16
  nftproxy --from-files=manifests/
  nftproxy --cleanup`,
		Args: onlyEmptyArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return runRoot(cmd, flags) },
	}
	flags.AddTo(root.Flags())
	root.AddCommand(newExplainCommand(), newTraceCommand(), newFlowsCommand(),
		newStatusCommand(), newCheckCommand(), newDoctorCommand(), newRenderCommand())
	return root
}

// onlyEmptyArgs accepts empty arguments, as kube-proxy does, and no others. An installer's template can leave an
// empty argument where an optional flag is unset.
func onlyEmptyArgs(cmd *cobra.Command, args []string) error {
	return cobra.NoArgs(cmd, slices.DeleteFunc(slices.Clone(args), func(arg string) bool { return arg == "" }))
}

func runRoot(cmd *cobra.Command, flags *options.Flags) error {
	o, err := flags.Load()
	switch {
	case err != nil:
		return err
	case o.Version == options.VersionRaw:
		info, _ := debug.ReadBuildInfo()
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "nftproxy %s\n%s", version, info)
		return err
	case o.Version != "":
		_, err = fmt.Fprintln(cmd.OutOrStdout(), "nftproxy", version)
		return err
	}
	if err := logging.Start(o.Logging); err != nil {
		return err
	}
	err = act(cmd.Context(), flags, o)
	if err != nil && (o.Logging.JSON || o.Logging.File != "") {
		// A log collector reads JSON or the log file, and would miss a plain line on standard error.
		klog.ErrorS(err, "Exiting")
		return errLogged
	}
	return err
}

// act runs the proxy, or the action that takes its place.
func act(ctx context.Context, flags *options.Flags, o *options.Options) error {
	if o.WriteConfigTo != "" {
		daemon.Warn(o.Warnings, nil)
		return o.WriteConfig()
	}
	if err := host.Check(); err != nil {
		return err
	}
	switch {
	case o.Cleanup:
		return daemon.Cleanup(ctx, o)
	case o.InitOnly:
		// kube-proxy's rules are not removed here: they serve until the main container's rules are in.
		daemon.Warn(o.Warnings, nil)
		daemon.Prepare(ctx, o)
		return nil
	}
	return daemon.Run(ctx, version, flags, o)
}
