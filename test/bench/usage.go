package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/test/lab"
)

// tick is the unit of the times in /proc.
const tick = 10 * time.Millisecond

// usage is what a process group has taken.
type usage struct {
	cpu      time.Duration // user and system, that of ended children included
	resident float64       // bytes
}

// usageOf adds up the group that leader leads. The sandbox has few processes.
func usageOf(leader int) (u usage) {
	entries, _ := os.ReadDir("/proc") // the sandbox mounted it
	leaderName, _ := readStat(leader)
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// Fields are numbered as in proc_pid_stat(5).
		const group, childUser, childSystem, pages = 5, 16, 17, 24
		name, field := readStat(pid)
		if field(group) != leader {
			continue
		}
		u.cpu += cpuClock(pid) + time.Duration(field(childUser)+field(childSystem))*tick
		// Until its exec, a child shows its parent's name and memory.
		if pid == leader || name != leaderName {
			u.resident += float64(field(pages) * os.Getpagesize())
		}
	}
	return u
}

// readStat gives zeros for a process that has ended.
func readStat(pid int) (name string, field func(int) int) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	_, rest, _ := strings.Cut(string(stat), "(")
	name, rest, _ = strings.Cut(rest, ") ")
	fields := strings.Fields(rest)
	return name, func(number int) (value int) {
		if i := number - 3; i < len(fields) {
			value, _ = strconv.Atoi(fields[i])
		}
		return value
	}
}

// cpuClock reads the clock of clock_getcpuclockid(3), which is finer than ticks.
func cpuClock(pid int) time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|2), &now) // zero once the process has ended
	return time.Duration(now.Nano())
}

// watchPeak returns the group's greatest resident size up to the end of ctx.
// Sampling can miss a peak, so the leader's own high-water mark counts too.
func watchPeak(ctx context.Context, leader int) (peak float64) {
	for ticks := time.Tick(50 * time.Millisecond); ; {
		select {
		case <-ticks:
			peak = max(peak, usageOf(leader).resident)
		case <-ctx.Done():
			return max(peak, sumSizes(fmt.Sprintf("/proc/%d/status", leader), "VmHWM"))
		}
	}
}

// wakeUps counts the times that a process's threads have gone to sleep.
func wakeUps(pid int) (sum float64) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid)) // the pattern is sound
	for _, status := range threads {
		n, _ := strconv.ParseFloat(procValue(status, "voluntary_ctxt_switches"), 64)
		sum += n
	}
	return sum
}

// kernelMemory is the whole machine's, so only a quick difference means anything.
func kernelMemory() float64 { return sumSizes("/proc/meminfo", "SUnreclaim", "VmallocUsed", "Percpu") }

// sumSizes adds up lines such as "VmHWM: 12 kB", in bytes.
func sumSizes(path string, keys ...string) (sum float64) {
	for _, key := range keys {
		kibibytes, _ := strconv.ParseFloat(strings.TrimSuffix(procValue(path, key), " kB"), 64)
		sum += kibibytes * 1024
	}
	return sum
}

// procValue returns what follows a key and a colon, or "".
func procValue(path, key string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if name, value, _ := strings.Cut(line, ":"); strings.TrimSpace(name) == key {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// awaitCalm waits until the machine is nine tenths idle. The API server, and the
// kernel as it frees earlier rules, would otherwise slow whoever comes next.
func awaitCalm(t lab.TB, limit time.Duration) {
	const window = 200 * time.Millisecond
	idle := func() time.Duration {
		uptime, err := os.ReadFile("/proc/uptime")
		lab.Must(t, err)
		seconds, err := time.ParseDuration(strings.Fields(string(uptime))[1] + "s")
		lab.Must(t, err)
		return seconds
	}
	if limit == 0 {
		return
	}
	runtime.GC()
	err := lab.Poll(limit, func() error {
		before := idle()
		time.Sleep(window)
		if share := float64(idle()-before) / float64(window) / float64(runtime.NumCPU()); share < 0.9 {
			return fmt.Errorf("the machine is only %.0f%% idle", 100*share)
		}
		return nil
	})
	if err != nil {
		t.Logf("  warning: %v, so the next figure is too slow", err)
	}
}

func describeMachine(t lab.TB) string {
	var name unix.Utsname
	lab.Must(t, unix.Uname(&name))
	return fmt.Sprintf("%d cores (%s, %s), %.0f GiB, Linux %s",
		runtime.NumCPU(), procValue("/proc/cpuinfo", "model name"), runtime.GOARCH,
		sumSizes("/proc/meminfo", "MemTotal")/(1<<30), unix.ByteSliceToString(name.Release[:]))
}
