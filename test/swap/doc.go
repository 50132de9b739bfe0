// Package swap tests what an operator relies on when nftproxy takes the place of
// kube-proxy: takeover and rollback under traffic, the command line,
// configuration reloads and localhost NodePorts. The tests that need an API
// server or the real kube-proxy have the build tag e2e.
package swap
