package host

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// LegacyDropPolicy is a chain of legacy iptables' filter table whose policy is DROP.
type LegacyDropPolicy struct {
	Family model.Family
	Chain  string // INPUT or FORWARD
	// Bare is set if the chain has no rules, and so drops everything.
	Bare bool
}

// LegacyDropPolicies needs no tools, and loads no table.
func LegacyDropPolicies() (list []LegacyDropPolicy, err error) {
	const (
		// In struct ipt_getinfo, the offsets of each hook's first rule and of its policy.
		firstRules, policies = 36, 56
		targetHeader, drop   = 32, -1
	)
	// A policy has no matches, so its target follows struct ipt_entry or ip6t_entry.
	entrySize := model.PerFamily[int]{112, 168}
	for _, family := range model.Families {
		l := legacyFamilies[family]
		info, entries, failure := l.readLoadedTable("filter")
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("read legacy %s: %w", l.tool, failure))
		}
		if failure != nil || info == nil {
			continue
		}
		for i, chain := range []string{"INPUT", "FORWARD"} {
			offset := func(array int) int { return int(binary.NativeEndian.Uint32(info[array+4*(i+1):])) }
			verdict := offset(policies) + entrySize[family] + targetHeader
			if verdict+4 <= len(entries) && int32(binary.NativeEndian.Uint32(entries[verdict:])) == drop {
				list = append(list, LegacyDropPolicy{family, chain, offset(firstRules) == offset(policies)})
			}
		}
	}
	return list, err
}
