// Package e2e runs nftproxy, and kube-proxy beside it, against a real API
// server. Its tests have the build tag e2e: run them with "make e2e".
package e2e
