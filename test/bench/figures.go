package main

import (
	"fmt"
	"strconv"
)

// A figure is something measured. Times are in seconds, and memory in bytes.
type figure string

const (
	coldStart      figure = "start"
	warmStart      figure = "restart"
	quietChange    figure = "change"
	replacePod     figure = "replace-pod"
	growPool       figure = "grow-pool"
	shrinkPool     figure = "shrink-pool"
	changeRanges   figure = "change-ranges"
	changeAffinity figure = "change-affinity"
	changePolicy   figure = "change-policy"
	deleteService  figure = "delete-service"
	addService     figure = "add-service"
	slowestChange  figure = "slowest-change" // has no samples: it stands for one of the kinds
	deleteFifth    figure = "delete-fifth"
	churnChange    figure = "churn-change"
	churnCPU       figure = "churn-cpu"
	steadyMemory   figure = "steady-memory"
	peakMemory     figure = "peak-memory"
	rulesMemory    figure = "kernel-memory"
	idleWakeUps    figure = "idle-wake-ups"
	scrape         figure = "scrape"
	explainLive    figure = "explain"
	explainFiles   figure = "explain-files"
	render         figure = "render"
	filesStart     figure = "files-start"
)

// kinds are the changes that the subject undergoes.
var kinds = []figure{
	replacePod, growPool, shrinkPool, changeRanges, changeAffinity, changePolicy, deleteService, addService,
}

var titles = map[figure]string{
	coldStart:      "Start",
	warmStart:      "Restart",
	quietChange:    "One endpoint change",
	replacePod:     "Replace a pod",
	growPool:       "Grow past a power of two",
	shrinkPool:     "Shrink again",
	changeRanges:   "Change source ranges",
	changeAffinity: "Switch affinity",
	changePolicy:   "Switch traffic policy",
	deleteService:  "Delete a Service",
	addService:     "Add a Service",
	slowestChange:  "Slowest kind of change",
	deleteFifth:    "Delete a fifth of the Services",
	churnChange:    "One change under churn",
	churnCPU:       "CPU for 15 s of churn",
	steadyMemory:   "Memory, steady",
	peakMemory:     "Memory, peak",
	rulesMemory:    "Kernel memory of the rules",
	idleWakeUps:    "Wake-ups a second when idle",
	scrape:         "Scrape of `/metrics`",
	explainLive:    "`explain`",
	explainFiles:   "`explain --from-files`",
	render:         "`render --from-files`",
	filesStart:     "Start with `--from-files`",
}

// cpu is the proxy's CPU time for f, up to its coming to rest.
func (f figure) cpu() figure { return f + "-cpu" }

func (f figure) format(value float64) string {
	switch f {
	case steadyMemory, peakMemory, rulesMemory:
		return round(value/(1<<20)) + " MiB"
	case idleWakeUps:
		return fmt.Sprintf("%.1f", value)
	}
	if value < 0.1 {
		return round(1000*value) + " ms"
	}
	return round(value) + " s"
}

// round keeps two or three digits of a small number.
func round(value float64) string {
	switch {
	case value < 1:
		return fmt.Sprintf("%.2f", value)
	case value < 10:
		return fmt.Sprintf("%.1f", value)
	}
	return thousands(value)
}

func thousands(value float64) string {
	text := strconv.FormatFloat(value, 'f', 0, 64)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
