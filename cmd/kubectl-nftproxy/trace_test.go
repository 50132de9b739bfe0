package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spf13/cobra"
	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/cluster"
	"github.com/nftproxy/nftproxy/cmd/kubectl-nftproxy/internal/compare"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const watchFor = 10 * time.Second

// followWith traces from n1, whose connections to n2 go unanswered in the first rounds and then stop coming.
func followWith(t *testing.T, rounds int, n2 question) (text string, took time.Duration) {
	cmd := new(cobra.Command)
	cmd.SetContext(t.Context())
	cmd.SetErr(io.Discard)
	tr := &tracer{survey: newSurvey(cmd, nil, time.Minute), duration: watchFor, execute: func([]string) question { return n2 }}
	tr.scope.Node, tr.patient = "n1", true
	tr.nodes = []cluster.Node{{Name: "n1", Ready: true, Pods: []*v1.Pod{{}}}, {Name: "n2", Ready: true, Pods: []*v1.Pod{{}}}}

	began := time.Now()
	answer := tr.follow(func(ctx context.Context, _ *cluster.Client, _ cluster.Node) compare.Answer {
		r := journey.Report{Node: "n1"}
		if rounds--; rounds >= 0 {
			r.Connections, r.Paths = 5, []journey.Path{{
				Count: 5, Node: "n2", Source: netip.MustParseAddr("10.244.1.4"), Endpoint: netip.MustParseAddrPort("10.244.2.2:80"),
				Protocol: model.TCP,
				Result:   journey.Result{Outcome: journey.Unanswered, Summary: "nothing came back", Causes: []string{"anything"}},
			}}
		}
		return reportAfter(ctx, r)
	})
	return strings.Join(answer.Warnings, "") + answer.Text, time.Since(began)
}

func reportAfter(ctx context.Context, r journey.Report) compare.Answer {
	if err := runner.Sleep(ctx, watchFor); err != nil {
		return compare.Failed(err)
	}
	encoded, _ := json.Marshal(r)
	return compare.Answer{Report: encoded}
}

func TestADeadEndpointNodeCostsATraceNoSecondRound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		text, took := followWith(t, 2, func(context.Context, *cluster.Client, cluster.Node) compare.Answer {
			time.Sleep(firstPing + pingTimeout)
			return compare.Failed(errors.New("it is dead"))
		})
		if !strings.Contains(text, "on n2: the node could not be asked: it is dead") || took >= watchFor+5*time.Second {
			t.Errorf("after %v:\n%s", took, text)
		}
	})
}

func TestAnIdleClientIsNotTakenForABrokenNetwork(t *testing.T) {
	seesNothing := func(ctx context.Context, _ *cluster.Client, _ cluster.Node) compare.Answer {
		return reportAfter(ctx, journey.Report{Node: "n2"})
	}
	const blame = "the network between the nodes"
	synctest.Test(t, func(t *testing.T) {
		if text, _ := followWith(t, 2, seesNothing); !strings.Contains(text, blame) {
			t.Errorf("with a busy client:\n%s", text)
		}
		if text, _ := followWith(t, 1, seesNothing); strings.Contains(text, blame) || !strings.Contains(text, "not followed further") {
			t.Errorf("with one that has stopped:\n%s", text)
		}
	})
}
