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

// ErrBadNews is returned by a command that worked, but whose report shows a fault. It gives exit status 2 and no error
// message. Any other error gives exit status 1.
var ErrBadNews = errors.New("the answer is no")

// Version returns the version that the build has set, or else the module's.
func Version(set string) string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return cmp.Or(set, info.Main.Version)
	}
	return set
}

// Run runs a command line, and returns the exit status. Any of the signals cancels the command's context. complain
// prints an error.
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
