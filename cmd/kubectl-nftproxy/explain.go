package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/compare"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/objects"
	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// maxReviewed bounds the Services whose objects are read: thousands can share an address.
	maxReviewed = 5
	// maxCandidates bounds the pods among which the nearest labels are looked for.
	maxCandidates = 1000
)

var errNoExec = errors.New("this user may not exec into the proxy's pods")

func newExplainCommand(kube *kubeFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain TARGET",
		Short: "Say what the nodes do with a Service's connections, and why",
		Long: `Say what the nodes do with a Service's connections, and why, and check its selector and
targetPort against its pods. Without the right to exec into the proxy's pods, it answers from the API alone.

` + target.Help,
		Example: `  kubectl nftproxy explain svc/web -n shop --probe
  kubectl nftproxy explain 10.96.0.10:53/udp --from 10.244.1.7 --node node-1`,
		Args:              cli.OneTarget,
		ValidArgsFunction: kube.completeService,
	}
	cmd.Flags().IP("from", nil, "the client's `IP` (default: a pod, the node and an outsider)")
	cmd.Flags().Bool("probe", false, "connect to each endpoint from each node")
	e := explainer{newSurvey(cmd, kube, execTimeout)}
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		t, err := kube.target(args[0])
		if err != nil {
			return err
		}
		nodes, err := e.permittedNodes(cmd.Context())
		switch {
		case apierrors.IsForbidden(err), errors.Is(err, errNoExec):
			return e.fromAPI(cmd.Context(), t)
		case err != nil:
			return err
		}
		return e.fromNodes(cmd.Context(), t, nodes)
	}
	return cmd
}

// explanation is the nodes' answers, and the plugin's own checks of the Services against their pods.
type explanation struct {
	compare.Report
	Objects []*objects.Report `json:"objects,omitempty"`
}

func (e explanation) Print(out *screen.Screen, all bool) {
	e.Report.Print(out, all)
	for _, r := range e.Objects {
		r.Print(out, all)
	}
}

type explainer struct{ *survey }

// permittedNodes lists the nodes to ask. It returns errNoExec if the user may not exec into their proxy pods.
func (e explainer) permittedNodes(ctx context.Context) ([]cluster.Node, error) {
	nodes, err := e.client.Nodes(ctx, e.scope)
	i := slices.IndexFunc(nodes, func(n cluster.Node) bool { return len(n.Pods) > 0 })
	if i < 0 {
		return nodes, err
	}
	// If the access review itself fails, go on: each node's answer will then show any denial.
	if allowed, err := e.client.MayExec(ctx, nodes[i].Pods[0]); err == nil && !allowed {
		return nil, errNoExec
	}
	return nodes, nil
}

func (e explainer) fromNodes(ctx context.Context, t target.Target, nodes []cluster.Node) error {
	command := e.command("explain")
	for _, name := range []string{"from", "probe"} {
		if flag := e.cmd.Flag(name); flag.Changed {
			command = append(command, "--"+name+"="+flag.Value.String())
		}
	}
	answers := e.askAll(nodes, askProxy(append(command, "--", t.String())))
	report := explanation{Report: compare.Sort(answers)}
	names, refused := servicesIn(answers)
	for _, name := range names {
		// A Service that cannot be fetched only goes unchecked. The nodes' answers are still worth printing.
		if service, err := e.client.Service(ctx, name); err == nil {
			if r := objects.Check(e.withPods(ctx, t, service), refused[name]); r != nil {
				report.Objects = append(report.Objects, r)
			}
		}
	}
	return e.write(report, answers)
}

// servicesIn names the Services that nodes reported on, and those of which some endpoint refuses.
func servicesIn(answers []compare.Answer) (names []model.Name, refused map[model.Name]bool) {
	refused = map[model.Name]bool{}
	for _, a := range answers {
		var report struct {
			Services []struct {
				Name    model.Name
				Traffic []struct{ Probe string }
			}
		}
		_ = json.Unmarshal(a.Report, &report) // a node without a report names none
		for _, s := range report.Services {
			if !slices.Contains(names, s.Name) && len(names) < maxReviewed {
				names = append(names, s.Name)
			}
			refused[s.Name] = refused[s.Name] || slices.Contains(s.Traffic, struct{ Probe string }{"refused"})
		}
	}
	return names, refused
}

// withPods fetches the pods that a Service selects. If there are none, it fetches the namespace's other pods, among
// which to look for similar labels.
func (e explainer) withPods(ctx context.Context, t target.Target, service *v1.Service) objects.Input {
	in := objects.Input{Target: t, Service: service}
	if len(service.Spec.Selector) == 0 {
		return in
	}
	options := metav1.ListOptions{FieldSelector: "status.phase!=Succeeded,status.phase!=Failed"}
	selected := options
	selected.LabelSelector = labels.FormatLabels(service.Spec.Selector)
	in.Pods, in.PodsErr = e.client.Pods(ctx, service.Namespace, selected)
	if in.PodsErr == nil && len(in.Pods) == 0 {
		options.Limit = maxCandidates
		in.OtherPods, in.PodsErr = e.client.Pods(ctx, service.Namespace, options)
	}
	return in
}

// fromAPI answers from the API's objects alone, for a user who may not ask the nodes.
func (e explainer) fromAPI(ctx context.Context, t target.Target) error {
	services, unknown, err := e.find(ctx, t)
	if err != nil {
		return err
	}
	report := explanation{Report: compare.Report{Groups: []compare.Group{}}}
	if len(services) == 0 {
		report.Objects = append(report.Objects, unknown)
	}
	for _, service := range services[:min(len(services), maxReviewed)] {
		in := e.withPods(ctx, t, &service)
		in.Slices, err = e.client.Slices(ctx, &service)
		if err != nil {
			return fmt.Errorf("list the EndpointSlices: %w", err)
		}
		in.Events, in.EventsErr = e.client.Events(ctx, &service)
		report.Objects = append(report.Objects, objects.Plan(in))
	}
	for _, name := range []string{"node", "from", "probe"} {
		if e.cmd.Flag(name).Changed {
			e.cmd.PrintErrf("warning: --%s has no effect, since %v\n", name, errNoExec)
		}
	}
	return e.output.Write(e.cmd, report, !slices.ContainsFunc(report.Objects, (*objects.Report).IsBad))
}

// find returns the Services that have a target, and the report to give if there is none.
func (e explainer) find(ctx context.Context, t target.Target) (found []v1.Service, unknown *objects.Report, err error) {
	if t.IsName() {
		service, err := e.client.Service(ctx, t.Name)
		if !apierrors.IsNotFound(err) {
			return []v1.Service{*service}, nil, err
		}
	}
	namespace := t.Name.Namespace
	all, err := e.client.Services(ctx, namespace)
	if apierrors.IsForbidden(err) && namespace == "" {
		namespace = e.scope.Home
		all, err = e.client.Services(ctx, namespace)
	}
	for _, service := range all {
		if !t.IsName() && t.IsWantedBy(convert.Service(&service), !t.Addr.IsValid()) {
			found = append(found, service)
		}
	}
	return found, objects.Unknown(t, namespace, all), err
}
