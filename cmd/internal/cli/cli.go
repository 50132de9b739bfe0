// Package cli holds what the command lines of nftproxy and of its kubectl plugin share.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// ErrBadNews ends a command that has printed an answer which scripts should take
// for a no. Other errors give exit status 1, and this one 2.
var ErrBadNews = errors.New("the answer is no")

// Version returns the version that the build has set, or else the module's.
func Version(set string) string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return cmp.Or(set, info.Main.Version)
	}
	return set
}

// Run runs a command line until it ends or gets a signal, and returns the exit
// status. It leaves the report of an error to complain.
func Run(root *cobra.Command, complain func(error), signals ...os.Signal) int {
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	switch err := root.ExecuteContext(ctx); {
	case errors.Is(err, ErrBadNews):
		return 2
	case err != nil:
		complain(err)
		return 1
	}
	return 0
}

// OneTarget checks the arguments of a command that takes a target.
func OneTarget(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("%s takes one target: a Service, IP:port or a NodePort", cmd.Name())
	}
	return nil
}

const invalidFlag = "invalid"

// AddInvalidFlag gives a trace command --invalid.
func AddInvalidFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool(invalidFlag, false, "trace the packets that conntrack finds invalid, instead of a target")
}

// TargetOrInvalid checks the arguments of a command that has [AddInvalidFlag].
func TargetOrInvalid(cmd *cobra.Command, args []string) error {
	switch invalid, _ := cmd.Flags().GetBool(invalidFlag); {
	case !invalid:
		return OneTarget(cmd, args)
	case len(args) > 0:
		return errors.New("--invalid takes the place of the target")
	}
	return nil
}
