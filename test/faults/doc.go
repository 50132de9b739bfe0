// Package faults runs the daemon while things go wrong around it, and judges it
// by real packets. docs/reliability.md says which promise each test checks.
//
// Tests that need an API server have the build tag e2e. The large cases are in
// package soak.
package faults
