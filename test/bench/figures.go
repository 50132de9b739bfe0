package main

import (
	"fmt"
	"math"
	"strconv"
)

// A figure is something measured. Times are in seconds, and memory in bytes.
type figure string

const (
	coldStart      figure = "start"
	warmStart      figure = "restart"
	quietChange    figure = "change"
	churnChange    figure = "churn-change"
	churnCPU       figure = "churn-cpu"
	eagerStart     figure = "eager-restart"
	eagerChange    figure = "eager-churn-change"
	eagerCPU       figure = "eager-churn-cpu"
	addService     figure = "add-service"
	growPool       figure = "grow-pool"
	shrinkPool     figure = "shrink-pool"
	deleteService  figure = "delete-service"
	steadyMemory   figure = "steady-memory"
	peakMemory     figure = "peak-memory"
	rulesMemory    figure = "kernel-memory"
	connectionRate figure = "connection-rate"
	rateShare      figure = "connection-rate-share"
	idleTime       figure = "idle-time"
	idleCPU        figure = "idle-cpu"
	idleWrites     figure = "idle-writes"
	elements       figure = "elements"
	series         figure = "series"
	scrape         figure = "scrape"
)

var titles = map[figure]string{
	coldStart:      "Start, empty kernel",
	warmStart:      "Restart over existing rules",
	quietChange:    "One endpoint change",
	churnChange:    "One change under churn",
	churnCPU:       "CPU for 15 s of churn",
	eagerChange:    "One change under churn, zero `minSyncPeriod`",
	eagerCPU:       "CPU for churn, zero `minSyncPeriod`",
	addService:     "Add a Service",
	growPool:       fmt.Sprintf("From %d endpoints to %d", fewEndpoints, manyEndpoints),
	shrinkPool:     fmt.Sprintf("From %d endpoints to %d", manyEndpoints, fewEndpoints),
	deleteService:  "Delete a Service",
	steadyMemory:   "Memory, steady",
	peakMemory:     "Memory, peak",
	rulesMemory:    "Kernel memory of the rules",
	connectionRate: "New connections a second",
	rateShare:      "The same, as a share of a bare node's",
	idleTime:       "Idle, time watched",
	idleCPU:        "Idle, share of a core",
	idleWrites:     "Idle, commits",
	elements:       "Map elements",
	series:         "Per-Service series",
	scrape:         "Scrape of `/metrics`",
}

func (f figure) format(value float64) string {
	switch f {
	case steadyMemory, peakMemory, rulesMemory:
		return round(value/(1<<20)) + " MiB"
	case idleCPU:
		return fmt.Sprintf("%.3f%%", 100*value)
	case rateShare:
		return fmt.Sprintf("%.1f%%", 100*value)
	case connectionRate:
		return thousands(100 * math.Round(value/100))
	case idleWrites, elements, series:
		return thousands(value)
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
