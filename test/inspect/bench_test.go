package inspect

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/test/lab"
)

// The flows are UDP, as those are quick to make. All go to the Service that is asked about, which costs the most.
func BenchmarkAt100000Flows(b *testing.B) {
	const clients, perClient = 2, 50_000
	node := lab.New(b).AddNode("node1")
	s := lab.NewService(1)
	for _, name := range []string{"a", "b", "c", "d"} {
		pod := node.AddPod(name)
		pod.Mute()
		s.Endpoints = append(s.Endpoints, pod.Endpoint())
	}
	daemon := node.StartProxy(lab.NFTProxy, lab.NewFiles(b, append(s.Objects(), node.Object())...).Flag())
	node.KeepUDPFlows()
	for range clients {
		client := node.AddPod("client")
		client.Flood(client.IP.At(lab.IPv4, 1024), s.ClusterIP.At(lab.IPv4, lab.ServicePort), perClient)
	}
	var commandsUsed time.Duration
	run := func(args ...string) []byte {
		cmd := node.NS.Command(lab.NFTProxy.Path(b), args...)
		out, err := cmd.Output()
		lab.Must(b, err)
		commandsUsed += cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
		return out
	}
	lab.Eventually(b, "all flows to be counted", func() error {
		var r flows.Report
		lab.Must(b, json.Unmarshal(run("flows", "-o", "json"), &r))
		if len(r.Services) != 1 || r.Services[0].Unanswered != clients*perClient {
			return fmt.Errorf("got %+v", r)
		}
		return nil
	})
	for _, command := range []string{"explain", "flows"} {
		b.Run(command, func(b *testing.B) {
			before := commandsUsed + processorTime(b, daemon.Pid())
			for b.Loop() {
				run(command, s.Name)
			}
			used := commandsUsed + processorTime(b, daemon.Pid()) - before
			b.ReportMetric(float64(used.Milliseconds())/float64(b.N), "cpu-ms/op")
		})
	}
}

func processorTime(b *testing.B, pid int) time.Duration {
	process, err := procfs.NewProc(pid)
	lab.Must(b, err)
	stat, err := process.Stat()
	lab.Must(b, err)
	return time.Duration(stat.CPUTime() * float64(time.Second))
}
