package daemon

import "github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"

// failedInserts has a socket of its own for each call, as scrapes may overlap.
func failedInserts() (uint64, error) {
	var table conntrack.Table
	defer table.Close()
	stats, err := table.Stats()
	return stats.InsertFailed, err
}
