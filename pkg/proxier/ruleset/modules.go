package ruleset

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Need says what a kernel module is needed for.
type Need uint8

// The needs.
const (
	ForFamily    Need = iota // any rule of the IP family
	ForHashing               // source hashing, session affinity and retries
	ForLogging               // noticing dead nodes and refusals
	ForAddresses             // telling the host's addresses, for which the daemon's list stands in
)

func (n Need) String() string {
	return [...]string{
		"the basic rules",
		"source hashing, session affinity and retries", "avoiding dead nodes, and retries", "the test for a local address",
	}[n]
}

// Module is a kernel module that the rules use.
type Module struct {
	// Name may name several, with spaces between them, as modprobe -a takes them.
	Name string
	Need Need
	// Probe is a small transaction that the kernel refuses if it lacks the module.
	Probe *rule.Delta
}

// Modules lists what one family's rules use beyond nf_tables itself.
func Modules(family model.Family) []Module {
	probe := func(hook *rule.Hook, statements ...rule.Statement) *rule.Delta {
		chain := &rule.Chain{Name: "probe", Hook: hook, Rules: []rule.Rule{statements}}
		return &rule.Delta{
			AddSets:   []setChange{{Object: tableMaps[plainTable], Family: family}},
			PutChains: []chainChange{{Object: chain, Family: family}},
		}
	}
	hash := draw(hashedTable, 2)
	hash.Map = tableMaps[plainTable]
	counter := probe(nil, rule.Return{})
	counter.AddSets[0].Object = LocalhostCounters
	suffix := model.PerFamily[string]{"_ipv4", "_ipv6"}[family]
	return []Module{
		{"nft_chain_nat", ForFamily, probe(&rule.Hook{NAT: true, Point: rule.Output}, rule.Return{})},
		{"nft_ct", ForFamily, probe(nil, isNew)},
		{"nft_nat nft_numgen", ForFamily, probe(nil, draw(plainTable, 2))},
		{"nft_masq", ForFamily, probe(nil, rule.Masquerade{})},
		{"nft_reject" + suffix, ForFamily, probe(nil, rule.Reject{})},
		{"nft_counter", ForFamily, counter},
		{"nft_hash", ForHashing, probe(nil, hash)},
		{"nft_log nfnetlink_log", ForLogging, probe(nil, rule.Log{Group: SampleLogGroup})},
		{"nft_limit", ForLogging, probe(nil, sampleLimit)},
		{"nft_fib" + suffix, ForAddresses, probe(nil, rule.IsLocal{Field: rule.DestAddr})},
	}
}

// Lack is a module that the kernel refuses in one family.
type Lack struct {
	Module
	Family model.Family
	Err    error
}

// FindLacks returns the modules whose probes the kernel refuses. try must have the kernel check a transaction without
// committing it.
func FindLacks(try func(*rule.Delta) error, families model.PerFamily[bool]) (lacks []Lack) {
	for _, family := range model.FamiliesIn(families) {
		for _, module := range Modules(family) {
			if err := try(module.Probe); err != nil {
				lacks = append(lacks, Lack{module, family, err})
			}
		}
	}
	return lacks
}

// DoWithout turns off the families and features that need a missing module.
func (s *Settings) DoWithout(lacks []Lack) {
	for _, lack := range lacks {
		if lack.Need == ForFamily {
			s.Families[lack.Family] = false
		}
	}
	for _, lack := range lacks {
		if !s.Families[lack.Family] {
			continue // a family that is off may fail every probe, which says nothing about the other family
		}
		s.NoHash = s.NoHash || lack.Need == ForHashing
		s.Sample = s.Sample && lack.Need != ForLogging
		s.Retry = s.Retry && lack.Need != ForLogging && lack.Need != ForHashing
		s.NoFIB[lack.Family] = s.NoFIB[lack.Family] || lack.Need == ForAddresses
	}
}

// AllChains returns one family's sets and chains as they are when Services use every feature that the settings allow.
func (s *Settings) AllChains(family model.Family) *rule.Delta {
	l := layout{Settings: s, family: family}
	for kind := range featureKinds {
		needsHash := kind == affinityTimeout || kind == hashedSize || kind == sharedHashedSize
		if !needsHash || !s.NoHash {
			l.features = append(l.features, feature{family: family, kind: kind, n: 8})
		}
	}
	d := new(rule.Delta)
	for _, set := range allSets(family) {
		d.AddSets = append(d.AddSets, setChange{Object: set, Family: family})
	}
	for _, c := range l.build() {
		d.PutChains = append(d.PutChains, chainChange{Object: c, Family: family})
	}
	return d
}
