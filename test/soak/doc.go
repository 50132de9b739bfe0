// Package soak holds the tests that take too long for every change: a run under
// continuous traffic and faults, and the cases at the limits of size. They have
// the build tag soak, and "make soak" runs them. One short run has the tag e2e.
package soak
