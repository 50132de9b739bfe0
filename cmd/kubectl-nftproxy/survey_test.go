package main

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

func TestADeadNodeIsGivenUpWithinFiveSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		<-whileAlive(t.Context(), func(ctx context.Context) { <-ctx.Done() }).Done()
		if took := time.Since(began); took >= 5*time.Second {
			t.Errorf("it took %v", took)
		}
	})
}

func TestASlowNodeIsWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx := whileAlive(t.Context(), func(ctx context.Context) { _ = runner.Sleep(ctx, pingTimeout-time.Second) })
		time.Sleep(time.Minute)
		if err := context.Cause(ctx); err != nil {
			t.Error(err)
		}
	})
}

func TestTheCompleterIsKnownByItsName(t *testing.T) {
	for program, want := range map[string][]string{
		"/bin/kubectl-nftproxy":          {"ex"},
		"/bin/kubectl_complete-nftproxy": {"__complete", "ex"},
		"kubectl_complete-nftproxy.exe":  {"__complete", "ex"},
	} {
		if got := arguments([]string{program, "ex"}); !slices.Equal(got, want) {
			t.Errorf("%s: got %q", program, got)
		}
	}
}
