package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/compare"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const (
	// The first round traces on the client's node. The second adds the endpoints' nodes, and the third any node to
	// which those route their replies.
	maxRounds = 3
	// maxNewWatches bounds the traces that a round adds.
	maxNewWatches = 4
	// headStart is how much earlier the other nodes start to trace than the client's node, and how much later they
	// stop. Otherwise a connection at either end of the trace would seem never to have reached them.
	headStart = time.Second
)

func newTraceCommand(kube *kubeFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace (TARGET | --invalid) (--pod POD | --node NODE)",
		Short: "Follow real connections from a client's node to the endpoint's",
		Long: `Follow real connections through every table of the client's node, and say where each went or stopped.
If some fail beyond that node, it watches again there and on their endpoints' nodes, so keep the client connecting.

` + target.Help,
		Example: `  kubectl nftproxy trace svc/web -n shop --pod frontend-7d4b9
  kubectl nftproxy trace 30080 --node node-1 --from 203.0.113.7 --for 30s`,
		Args:              cli.TargetOrInvalid,
		ValidArgsFunction: kube.completeService,
	}
	t := &tracer{survey: newSurvey(cmd, kube, execTimeout), execute: askProxy}
	invalid := cli.AddInvalidFlag(cmd)
	pod := cmd.Flags().String("pod", "", "the client, as `[namespace/]name`; it sets --node and --from")
	completeFlag(cmd, "pod", kube.completePod)
	from := cmd.Flags().StringSlice("from", nil, "follow only the client of this `IP`")
	cmd.Flags().DurationVar(&t.duration, "for", 10*time.Second, "how long to watch")
	cmd.RunE = func(_ *cobra.Command, args []string) (err error) {
		switch {
		case *pod == "" && t.scope.Node == "":
			return errors.New("trace needs --pod, the client, or --node")
		case *pod != "" && (t.scope.Node != "" || *from != nil):
			return errors.New("--pod takes the place of --node and --from")
		case *pod != "":
			t.scope.Node, *from, err = t.locate(*pod)
			if err != nil {
				return fmt.Errorf("--pod: %w", err)
			}
		}
		if *invalid {
			return t.run(t.tracing(t.duration, *from, "--invalid"))
		}
		what, err := kube.target(args[0])
		if err != nil {
			return err
		}
		return t.run(t.tracing(t.duration, *from, "--", what.String()))
	}
	return cmd
}

// podName reads name, pod/name or namespace/name.
func (k *kubeFlags) podName(text string) (name model.Name, err error) {
	before, after, qualified := strings.Cut(text, "/")
	switch {
	case !qualified:
		name.Name = text
	case before == "pod" || before == "pods":
		name.Name = after
	default:
		return model.Name{Namespace: before, Name: after}, nil
	}
	name.Namespace, err = k.namespace()
	return name, err
}

// tracer holds the state of one trace command.
type tracer struct {
	*survey
	duration time.Duration
	nodes    []cluster.Node
	// execute makes the question that runs a command on a node. Tests replace it.
	execute func(command []string) question
}

// locate finds a pod's node and addresses.
func (t *tracer) locate(text string) (node string, ips []string, err error) {
	name, err := t.kube.podName(text)
	if err != nil {
		return "", nil, err
	}
	pod, err := t.client.Pod(t.cmd.Context(), name.Namespace, name.Name)
	if err != nil {
		return "", nil, fmt.Errorf("in namespace %s: %w", name.Namespace, err)
	}
	for _, ip := range pod.Status.PodIPs {
		ips = append(ips, ip.IP)
	}
	if len(ips) == 0 {
		return "", nil, fmt.Errorf("pod %s has no IP yet", name)
	}
	return pod.Spec.NodeName, ips, nil
}

func (t *tracer) tracing(duration time.Duration, from []string, args ...string) question {
	command := append(t.command("trace"), "--for="+duration.String())
	if len(from) > 0 {
		command = append(command, "--from="+strings.Join(from, ","))
	}
	return t.execute(append(command, args...))
}

func (t *tracer) run(ask question) (err error) {
	everywhere := t.scope
	everywhere.Node = ""
	t.nodes, err = t.client.Nodes(t.cmd.Context(), everywhere)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(t.nodes, func(n cluster.Node) bool { return n.Name == t.scope.Node }) {
		return fmt.Errorf("there is no Linux node %q", t.scope.Node)
	}
	t.timeout += max(t.duration, 0) + 2*headStart
	answers := []compare.Answer{t.follow(ask)}
	return t.write(compare.Sort(answers), answers)
}

// follow traces on the client's node, and then in further rounds on the nodes that [journey.Story] asks for. Reports
// can be joined only if they are about the same connections. So each round traces on the client's node again, and on
// all other nodes so far, and its reports replace the earlier ones.
func (t *tracer) follow(ask question) compare.Answer {
	answer, first := t.ask(t.cmd.Context(), t.scope.Node, ask)
	story := journey.Story{NodeOf: t.nodeOf}
	var watches []journey.Watch
	for round := 1; first != nil; round++ {
		joined, wanted := story.Tell(*first)
		if len(wanted) == 0 || round == maxRounds {
			t.retell(&answer, joined)
			break
		}
		wanted = wanted[:min(len(wanted), maxNewWatches)]
		watches = append(watches, wanted...)
		nodes := screen.Distinct(watches, func(w journey.Watch) string { return w.Node })
		slices.Sort(nodes)
		t.cmd.PrintErrf("Some connections fail beyond %s. Watching again, with %s; keep the client connecting.\n",
			t.scope.Node, screen.Escape(strings.Join(nodes, ", ")))
		again, sightings := t.watch(ask, watches)
		if again == nil || again.Connections == 0 || again.Good() && !first.Good() {
			// This round did not see the failure again, so its reports say nothing about the connections that failed.
			// Keep the earlier reports, and add only which nodes could not be asked.
			joined, _ = journey.Story{NodeOf: t.nodeOf, Sightings: withFailures(story.Sightings, sightings)}.Tell(*first)
			t.retell(&answer, joined)
			if again != nil {
				answer.Warnings = append(answer.Warnings, "No more connections failed, so these were not followed further.")
			}
			break
		}
		first, story.Sightings = again, sightings
	}
	return answer
}

// withFailures returns the earlier sightings, and those of the later ones that are errors. It reuses the map later.
func withFailures(earlier, later map[journey.Watch]journey.Sighting) map[journey.Watch]journey.Sighting {
	maps.DeleteFunc(later, func(_ journey.Watch, s journey.Sighting) bool { return s.Report != nil })
	maps.Copy(later, earlier)
	return later
}

// watch runs one round: it traces on the client's node and on the watches' nodes at the same time. If all watches fail,
// it cancels the trace on the client's node, since there would be nothing to join it with.
func (t *tracer) watch(ask question, watches []journey.Watch) (first *journey.Report, _ map[journey.Watch]journey.Sighting) {
	ctx, giveUp := context.WithCancel(t.cmd.Context())
	defer giveUp()
	var running sync.WaitGroup
	running.Go(func() {
		if runner.Sleep(ctx, headStart) == nil {
			_, first = t.ask(ctx, t.scope.Node, ask)
		}
	})
	var mu sync.Mutex
	sightings, failures := map[journey.Watch]journey.Sighting{}, 0
	for _, w := range watches {
		running.Go(func() {
			to := target.Target{Addr: w.To.Addr(), Port: w.To.Port(), Protocol: w.Protocol}
			answer, report := t.ask(ctx, w.Node, t.tracing(t.duration+2*headStart, []string{w.Source.String()}, "--", to.String()))
			mu.Lock()
			defer mu.Unlock()
			sightings[w] = journey.Sighting{Report: report, Error: answer.Error + answer.Skipped}
			if report == nil {
				failures++
			}
			if failures == len(watches) {
				giveUp()
			}
		})
	}
	running.Wait()
	return first, sightings
}

// ask returns a node's answer, and its report if it has one.
func (t *tracer) ask(ctx context.Context, name string, ask question) (compare.Answer, *journey.Report) {
	node := cluster.Node{Name: name}
	if i := slices.IndexFunc(t.nodes, func(n cluster.Node) bool { return n.Name == name }); i >= 0 {
		node = t.nodes[i]
	}
	answer, report := t.askNode(ctx, node, ask), new(journey.Report)
	if json.Unmarshal(answer.Report, report) != nil {
		return answer, nil
	}
	return answer, report
}

func (t *tracer) nodeOf(addr netip.Addr) string {
	for _, node := range t.nodes {
		if slices.ContainsFunc(node.Networks, func(p netip.Prefix) bool { return p.Contains(addr) }) {
			return node.Name
		}
	}
	return ""
}

// retell puts the joined report in the place of the node's own.
func (t *tracer) retell(answer *compare.Answer, joined *journey.Report) {
	answer.Report, _ = json.Marshal(joined) // plain data always encodes
	answer.Good, answer.Text = joined.Good(), cli.Text(joined, t.output.All)
}
