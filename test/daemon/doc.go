// Package daemon tests the daemon as a process: its command line, configuration reloads, health, the repair
// of its rules, and faults of the host and the API server. Tests that need an API server have the build tag e2e.
package daemon
