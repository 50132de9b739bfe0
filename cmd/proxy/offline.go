package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/proxy/internal/daemon"
	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier"
)

// offline gives a command the daemon's flags, so that it can work from the objects when no daemon runs.
type offline struct {
	*options.Flags
	cmd *cobra.Command
	set pflag.FlagSet
}

// addOfflineFlags accepts every setting, and shows the usual ones in --help.
func addOfflineFlags(cmd *cobra.Command) *offline {
	usual := []string{"config", "from-files", "kubeconfig", "hostname-override", "cluster-cidr", "proxy-mode"}
	actions := []string{"cleanup", "init-only", "write-config-to", "version"}
	f := &offline{Flags: options.NewFlags(), cmd: cmd}
	f.AddTo(&f.set)
	cmd.Flags().SetNormalizeFunc(f.set.GetNormalizeFunc())
	f.set.VisitAll(func(flag *pflag.Flag) {
		flag.Hidden = !slices.Contains(usual, flag.Name)
		if !slices.Contains(actions, flag.Name) {
			cmd.Flags().AddFlag(flag)
		}
	})
	f.set.Lookup("config").Usage = "KubeProxyConfiguration `file`"
	cmd.Long += "\n\nThe daemon's other settings are accepted too: see nftproxy --help."
	return f
}

// given reports whether the command line has any of the daemon's flags.
func (f *offline) given() (given bool) {
	f.set.VisitAll(func(flag *pflag.Flag) { given = given || flag.Changed })
	return given
}

// preview reads the objects once, and plans them as the daemon would.
func (f *offline) preview(ctx context.Context, o *options.Options, host proxier.HostFeatures,
) (*proxier.Preview, *daemon.Source, error) {
	src, err := daemon.OpenSource(o)
	if err != nil {
		return nil, nil, err
	}
	preview, err := proxier.NewPreview(o.Proxy, host, func(h config.Handler) error {
		warnings, err := src.List(ctx, h)
		f.warn(warnings...)
		return err
	})
	if err == nil && preview.Node() == nil {
		f.warn(fmt.Sprintf("there is no Node %q, so its zone and addresses are unknown; --hostname-override names the node", src.NodeName))
	}
	return preview, src, err
}

// load parses the flags and calls preview, for a command that has no other use for the options.
func (f *offline) load(ctx context.Context) (*proxier.Preview, *daemon.Source, error) {
	o, err := f.Load()
	if err != nil {
		return nil, nil, err
	}
	host := proxier.AnyHost
	host.TCPBeLiberal = o.Conntrack.TCPBeLiberal
	if o.ConfigFile != "" { // the file may have overridden flags
		f.warn(o.Warnings...)
	}
	return f.preview(ctx, o, host)
}

func (f *offline) warn(warnings ...string) {
	for _, w := range warnings {
		f.cmd.PrintErrln("nftproxy: warning:", screen.Escape(w))
	}
}
