// Package examples holds manifests for nftproxy --from-files. "make demo" runs them.
package examples

import "embed"

// Manifests are the files of this folder.
//
//go:embed *.yaml
var Manifests embed.FS
