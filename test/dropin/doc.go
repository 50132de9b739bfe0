// Package dropin tests nftproxy in kube-proxy's place, beside the other programs of a node: a swap, a boot,
// an upgrade and a rollback, network plugins, firewalls and the host's tools. Tests that need an API server
// or the real kube-proxy have the build tag e2e.
package dropin
