// Package traffic tests what the daemon's rules do to a Service's packets: balancing, session affinity,
// counters, stale flows, localhost NodePorts, and Services that are odd or too large.
package traffic
