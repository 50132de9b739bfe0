package metrics

// conntrackUse is the size of the conntrack table, and its limit.
type conntrackUse struct{ Entries, Limit int }

type conntrackSources struct {
	entries, limit *source[conntrackUse]
	insertFailed   *source[uint64]
}

// SetConntrackSources sets the functions that each scrape asks about the conntrack table.
func (m *Metrics) SetConntrackSources(use func() (entries, limit int, err error), insertFailed func() (uint64, error)) {
	readUse := func() ([]conntrackUse, error) {
		entries, limit, err := use()
		return []conntrackUse{{entries, limit}}, err
	}
	m.conntrack.entries.set(readUse)
	m.conntrack.limit.set(readUse)
	m.conntrack.insertFailed.set(func() ([]uint64, error) {
		n, err := insertFailed()
		return []uint64{n}, err
	})
}

func defineConntrack(b *builder) conntrackSources {
	return conntrackSources{
		entries: newSource(b, gauge, "nftproxy_conntrack_entries", "Flows in the conntrack table.", nil,
			func(u conntrackUse) (labelValues, float64) { return labelValues{}, float64(u.Entries) }),
		limit: newSource(b, gauge, "nftproxy_conntrack_entries_limit", "Flows that the conntrack table can hold.", nil,
			func(u conntrackUse) (labelValues, float64) { return labelValues{}, float64(u.Limit) }),
		insertFailed: newSource(b, counter, "nftproxy_conntrack_insert_failed_total",
			"New flows that were lost because they clashed with another.", nil,
			func(n uint64) (labelValues, float64) { return labelValues{}, float64(n) }),
	}
}
