// Package differential gives random clusters to nftproxy and to the real
// kube-proxy, and compares what each does with real packets. In iptables mode
// the nodes also get random neighbours: other programs' NAT rules and firewalls.
//
//	go test -tags e2e ./test/differential -seed=100 -clusters=20 -services=30
//
// The test has no model of a proxy. All that it expects, other than agreement,
// is in differences_test.go.
package differential
