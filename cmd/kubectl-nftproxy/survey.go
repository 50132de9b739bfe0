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
)

// question asks one node that has a proxy pod. It must return soon after ctx is done.
type question func(ctx context.Context, client *cluster.Client, node cluster.Node) compare.Answer

// survey is what all commands share: it finds the nodes, asks them and prints their answers.
type survey struct {
	cmd   *cobra.Command
	kube  *kubeFlags
	scope cluster.Scope

	output      *cli.Output
	concurrency int
	timeout     time.Duration
}

func newSurvey(cmd *cobra.Command, kube *kubeFlags, timeout time.Duration) *survey {
	s := &survey{cmd: cmd, kube: kube, output: cli.AddOutputFlags(cmd)}
	flags := cmd.Flags()
	flags.StringVar(&s.scope.Node, "node", "", "ask only the node of this `name`")
	flags.StringVarP(&s.scope.Selector, "selector", "l", "", "the proxy pods' `labels`, if not the chart's or kube-proxy's")
	flags.IntVar(&s.concurrency, "concurrency", 20, "nodes to ask at a time")
	flags.DurationVar(&s.timeout, "timeout", timeout, "how long to wait for each node")
	cmd.PreRunE = func(*cobra.Command, []string) error { return s.check() }
	return s
}

func (s *survey) check() error {
	switch {
	case s.concurrency < 1:
		return errors.New("--concurrency must be at least 1")
	case s.timeout <= 0:
		return errors.New("--timeout must be more than 0")
	}
	return nil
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
	ctx := s.cmd.Context()
	client, err := s.kube.client()
	if err != nil {
		return err
	}
	s.scope.Namespace = s.kube.proxyNamespace()
	nodes, err := client.Nodes(ctx, s.scope)
	if err != nil {
		return err
	}

	answers := make([]compare.Answer, len(nodes))
	progress := newProgress(s.cmd.ErrOrStderr(), len(nodes))
	var workers errgroup.Group
	workers.SetLimit(s.concurrency)
	for i, node := range nodes {
		workers.Go(func() error {
			answers[i] = s.askNode(ctx, client, node, ask)
			answers[i].Node = node.Name
			progress.step()
			return nil
		})
	}
	_ = workers.Wait() // a node's error is its answer

	good := !slices.ContainsFunc(answers, func(a compare.Answer) bool { return !a.Good })
	err = s.output.Write(s.cmd, compare.Sort(answers), good)
	if !slices.ContainsFunc(answers, func(a compare.Answer) bool { return a.Report != nil }) {
		return errors.New("no node gave a report")
	}
	return err
}

func (s *survey) askNode(ctx context.Context, client *cluster.Client, node cluster.Node, ask question) compare.Answer {
	if ctx.Err() != nil {
		return compare.Failed(context.Cause(ctx))
	}
	if len(node.Pods) == 0 {
		return compare.Failed(errors.New("it has no proxy pod"))
	}
	ctx, cancel := context.WithTimeoutCause(ctx, s.timeout, fmt.Errorf("timed out after %v", s.timeout))
	defer cancel()
	answer := ask(ctx, client, node)
	if answer.Error != "" && !node.Ready {
		answer.Error = "the Node is not Ready: " + answer.Error
	}
	return answer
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
