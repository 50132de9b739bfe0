package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"golang.org/x/term"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/compare"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

// question asks one node that has a proxy pod. It must return soon after ctx is done.
type question func(ctx context.Context, client *cluster.Client, node cluster.Node) compare.Answer

// survey puts one question to many nodes, which is what every command of the plugin does:
//
//  1. It lists the nodes, and finds the proxy's pod on each.
//  2. It asks each node on a goroutine of its own, up to --concurrency at a time. Most questions exec the nftproxy
//     command of the same name in the pod, which answers with a [screen.Envelope]. A node that fails or times out gets
//     an error for its answer, and does not affect the others.
//  3. Package compare groups the nodes that agree, and one answer of each group is printed.
type survey struct {
	cmd   *cobra.Command
	kube  *kubeFlags
	scope cluster.Scope
	// client is set once the command runs.
	client *cluster.Client

	output      *cli.Output
	concurrency int
	timeout     time.Duration
	// patient is set if the user gave --timeout. A node that seems dead is then waited for like any other.
	patient bool
}

func newSurvey(cmd *cobra.Command, kube *kubeFlags, timeout time.Duration) *survey {
	s := &survey{cmd: cmd, kube: kube, output: cli.AddOutputFlags(cmd)}
	flags := cmd.Flags()
	flags.StringVar(&s.scope.Node, "node", "", "ask only the node of this `name`")
	flags.StringVarP(&s.scope.Selector, "selector", "l", "", "the proxy pods' `labels`, if not the chart's or kube-proxy's")
	flags.StringVar(&s.scope.Namespace, "proxy-namespace", "", "the proxy pods' `namespace` (default: any)")
	flags.IntVar(&s.concurrency, "concurrency", 20, "nodes to ask at a time")
	flags.DurationVar(&s.timeout, "timeout", timeout, "how long to wait for each node; if given, also for one that seems dead")
	completeFlag(cmd, "node", kube.completeNode)
	if cmd.ValidArgsFunction == nil {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	cmd.PreRunE = func(*cobra.Command, []string) error { return s.prepare() }
	return s
}

func (s *survey) prepare() (err error) {
	switch {
	case s.concurrency < 1:
		return errors.New("--concurrency must be at least 1")
	case s.timeout <= 0:
		return errors.New("--timeout must be more than 0")
	}
	s.patient = s.cmd.Flags().Changed("timeout")
	s.scope.Home, err = s.kube.namespace()
	if err != nil {
		return err
	}
	s.client, err = s.kube.client()
	return err
}

// command is the start of the command line that runs on a node.
func (s *survey) command(verb string) []string {
	command := []string{"nftproxy", verb, "--output=" + screen.EnvelopeFormat}
	if s.output.All {
		command = append(command, "--all")
	}
	return command
}

func (s *survey) run(ask question) error {
	nodes, err := s.client.Nodes(s.cmd.Context(), s.scope)
	if err != nil {
		return err
	}
	answers := s.askAll(nodes, ask)
	return s.write(compare.Sort(answers), answers)
}

func (s *survey) askAll(nodes []cluster.Node, ask question) []compare.Answer {
	answers := make([]compare.Answer, len(nodes))
	progress := newProgress(s.cmd.ErrOrStderr(), len(nodes))
	var workers errgroup.Group
	workers.SetLimit(s.concurrency)
	for i, node := range nodes {
		workers.Go(func() error {
			answers[i] = s.askNode(s.cmd.Context(), node, ask)
			progress.step()
			return nil
		})
	}
	_ = workers.Wait() // a node's error is its answer
	return answers
}

// write prints a report, and takes the exit status from the answers in it.
func (s *survey) write(report cli.Report, answers []compare.Answer) error {
	good := !slices.ContainsFunc(answers, func(a compare.Answer) bool { return !a.Good })
	err := s.output.Write(s.cmd, report, good)
	if !slices.ContainsFunc(answers, func(a compare.Answer) bool { return a.Report != nil }) {
		return errors.New("no node gave a report")
	}
	return err
}

func (s *survey) askNode(ctx context.Context, node cluster.Node, ask question) (answer compare.Answer) {
	defer func() { answer.Node = node.Name }()
	switch {
	case ctx.Err() != nil:
		return compare.Failed(context.Cause(ctx))
	case node.NoDaemonSets && (len(node.Pods) == 0 || cluster.CheckRunning(node.Pods[0]) != nil):
		return compare.Skipped("such a node runs no DaemonSets")
	case len(node.Pods) == 0:
		return compare.Failed(errors.New("it has no proxy pod"))
	}
	ctx, cancel := context.WithTimeoutCause(ctx, s.timeout, fmt.Errorf("timed out after %v", s.timeout))
	defer cancel()
	if !s.patient {
		ctx = whileAlive(ctx, func(ctx context.Context) { _, _ = s.client.Exec(ctx, node.Pods[0], "nftproxy", "--version") })
	}
	answer = ask(ctx, s.client, node)
	if answer.Error != "" && !node.Ready {
		answer.Error = "the Node is not Ready: " + answer.Error
	}
	return answer
}

// A node is pinged if it has not answered after firstPing, and again pingInterval after each ping. So a dead node
// delays a command by firstPing plus pingTimeout, which is under 5 s.
const firstPing, pingTimeout, pingInterval = 500 * time.Millisecond, 4 * time.Second, 5 * time.Second

// whileAlive returns a context that ends if a call of ping takes longer than pingTimeout. A ping that fails quickly is
// as good as one that succeeds. This tells a dead node from a slow command, which the Node's Ready condition cannot do:
// that stays true for most of a minute after the node has died.
func whileAlive(ctx context.Context, ping func(context.Context)) context.Context {
	ctx, end := context.WithCancelCause(ctx)
	go func() {
		for delay := firstPing; runner.Sleep(ctx, delay) == nil; delay = pingInterval {
			verdict := time.AfterFunc(pingTimeout, func() {
				end(fmt.Errorf("its kubelet did not run a command within %v; --timeout waits longer", pingTimeout))
			})
			ping(ctx)
			verdict.Stop()
		}
	}()
	return ctx
}

// progress counts nodes on one line of a terminal, and erases it after the last.
type progress struct {
	mu          sync.Mutex
	w           io.Writer
	done, total int
}

func newProgress(w io.Writer, total int) *progress {
	if f, ok := w.(*os.File); !ok || !term.IsTerminal(int(f.Fd())) {
		w = io.Discard
	}
	p := &progress{w: w, total: total}
	p.draw()
	return p
}

func (p *progress) step() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done++
	p.draw()
}

func (p *progress) draw() {
	const eraseLine = "\r\x1b[K"
	fmt.Fprint(p.w, eraseLine)
	if p.done < p.total {
		fmt.Fprintf(p.w, "%d of %s answered", p.done, model.Count(p.total, "node"))
	}
}
