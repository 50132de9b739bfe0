package ruleset

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Affinity takes three lookups, with the packet's meta priority as the variable between them.
//
//	frontend           -> sticky id  (sticky-ids)
//	client and id      -> token      (clients, which packets write)
//	frontend and token -> endpoint   (tokens)
//
// A token is a hash of the endpoint. When an endpoint leaves a pool its token
// goes, so its clients move with that commit, and no record needs rewriting.
//
// A port has two ids, one for its Cluster pool and one for its Local pool. A client with no
// record under the one is looked up under the other, so that it keeps its endpoint when a
// traffic policy changes, if the new pool has that endpoint too.
//
// Records outlive the daemon. The clients maps, and the way in which ids and
// tokens are made, are a stored format.

const (
	// maxClients bounds the records that are kept by the client's address.
	maxClients = 1 << 20
	// When those run out, clients are hashed into this many records for each
	// pool. A flood then fills only its own Service's, and nobody loses affinity:
	// clients that share a record just share an endpoint.
	overflowBuckets = 1 << 16
	maxOverflow     = 1 << 24

	// Every record is made with the longest timeout, and then renewed with its
	// Service's. nft cannot load a saved record that has more time left than it
	// was made with.
	maxTimeout = 24 * time.Hour
	// timeoutGroups, a power of two, is the number of chains for more timeouts than that.
	timeoutGroups = 32
)

var (
	idValue, tokenValue = []rule.Column{rule.IDColumn}, []rule.Column{rule.TokenColumn}
	hashedClientKey     = []rule.Column{rule.NumberColumn, rule.IDColumn}

	sticky   = frontendSet("sticky", "frontends with affinity")
	twoPools = frontendSet("two-pools", "those of them whose port uses both of its pools")
	// StickyIDMaps hold the id of a frontend's default pool, and that of its port's other pool.
	StickyIDMaps = [...]*rule.Set{
		{Name: "sticky-ids", Comment: "such a frontend to the id of its clients' records", Key: frontendKey, Value: idValue},
		{Name: "other-sticky-ids", Comment: "likewise, for its port's other pool", Key: frontendKey, Value: idValue},
	}
	tokenKey  = []rule.Column{rule.AddrColumn, rule.ProtocolColumn, rule.PortColumn, rule.TokenColumn}
	tokenMaps = [len(poolRoles)]*rule.Set{
		{Name: "tokens", Comment: "frontend and token to endpoint", Key: tokenKey, Value: targetValue},
		{Name: "outside-tokens", Comment: "likewise, for outside clients of a Local policy", Key: tokenKey, Value: targetValue},
	}
	timeouts = &rule.Set{
		Name: "timeouts", Comment: "sticky id and affinity timeout", Key: []rule.Column{rule.IDColumn, rule.NumberColumn},
	}

	// nft 1.0.6 cannot list a rule that writes a key longer than IPv4's, so IPv6
	// clients are known by a 32-bit hash.
	clients = model.PerFamily[*rule.Set]{
		clientsMap("clients", []rule.Column{rule.AddrColumn, rule.IDColumn}, maxClients),
		clientsMap("clients", hashedClientKey, maxClients),
	}
	overflowClients = clientsMap("overflow-clients", hashedClientKey, maxOverflow)

	tokenOfPacket = rule.Key{{Source: rule.DestHash, N: math.MaxUint32}}
)

func clientsMap(name string, key []rule.Column, size uint32) *rule.Set {
	return &rule.Set{Name: name, Comment: "client and sticky id to token", Key: key, Value: tokenValue, Size: size, Dynamic: true}
}

// ClientMaps returns the maps that hold a family's affinity records.
func ClientMaps(family model.Family) []*rule.Set {
	return []*rule.Set{clients[family], overflowClients}
}

// recordMap is a map of records, and how a packet's key in it is made.
type recordMap struct {
	set *rule.Set
	key rule.Key
}

func (m recordMap) write(op rule.WriteOp, timeout time.Duration) rule.Write {
	return rule.Write{Op: op, Set: m.set, Key: m.key, Value: tokenOfPacket, Timeout: timeout}
}

func recordMaps(family model.Family) [2]recordMap {
	client := model.PerFamily[rule.Field]{saddr, {Source: rule.SourceHash, N: math.MaxUint32}}[family]
	return [...]recordMap{
		{clients[family], rule.Key{client, priority}},
		{overflowClients, rule.Key{{Source: rule.SourceHash, N: overflowBuckets}, priority}},
	}
}

// recall repeats a client's recorded choice, or forgets it if that endpoint is not in the pool.
// A packet that gets past these rules has its pool's handle again.
func (l *layout) recall(role poolRole, s scope) []rule.Rule {
	if !l.uses(affinityTimeout) {
		return nil
	}
	// The id of an outside pool is that of the port's other pool.
	own := rule.LoadPriority{Key: s.key(), Map: StickyIDMaps[role]}
	other := rule.LoadPriority{Key: s.key(), Map: StickyIDMaps[1-role]}
	follow := func(id rule.LoadPriority, records recordMap) rule.Rule {
		return rule.Rule{
			id, rule.LoadPriority{Key: records.key, Map: records.set}, setBits(borrowedMask, borrowed),
			rule.DNAT{Key: s.key(priority), Map: tokenMaps[role]},
		}
	}
	rules := []rule.Rule{when(l.uses(counting), s.notIn(sticky), rule.Goto{Chain: "balance"})}
	for _, records := range recordMaps(l.family) {
		rules = append(rules, follow(own, records), rule.Rule{own, records.forget()})
	}
	for _, records := range recordMaps(l.family) {
		rules = append(rules, follow(other, records))
	}
	return append(rules, reloadPool(role, s))
}

func (m recordMap) forget() rule.Write {
	return rule.Write{Op: rule.Delete, Set: m.set, Key: m.key, Value: rule.Key{priority}}
}

// reloadPool first clears the priority. If the lookup misses, an id or a token must not pass for the handle of some other pool.
func reloadPool(role poolRole, s scope) rule.Rule {
	return rule.Rule{rule.SetPriority{Value: uint32(borrowed)}, loadPool(role, s)}
}

// reassign is [layout.followChoice] for a frontend that may have affinity. The client's record
// goes, so that it sticks to the new endpoint, and does not move again when the refusing one leaves.
func (l *layout) reassign(role poolRole, s scope) rule.Rule {
	if !l.Retry || !l.uses(affinityTimeout) {
		return l.followChoice()
	}
	var rules []rule.Rule
	for _, records := range recordMaps(l.family) {
		rules = append(rules, rule.Rule{rule.LoadPriority{Key: s.key(), Map: StickyIDMaps[role]}, records.forget()})
	}
	rules = append(rules, reloadPool(role, s), rule.Rule{rule.Goto{Chain: "balance"}})
	chain := l.chain(role.prefix()+"reassign"+s.suffix, rules...)
	return rule.Rule{isTCP, hasChoice, rule.Goto{Chain: chain.Name}}
}

// record notes the endpoint of a new connection, for each pool that its port uses.
// It runs after DNAT, where conntrack knows the frontend.
func (l *layout) record() {
	if !l.uses(affinityTimeout) {
		return
	}
	address, nodePort := byAddress.dialled(), l.byNodePort().dialled()
	remember := rule.Jump{Chain: "remember"}
	var find []rule.Rule
	recordBy := func(name string, key rule.Key, conditions ...rule.Statement) {
		rules := []rule.Rule{{rule.Jump{Chain: "save-priority"}}}
		for _, protocol := range model.Protocols {
			// nft can type the original port only after a protocol match.
			is := rule.IsProtocol{Protocol: protocol}
			isSticky := append(rule.Rule{is, rule.In{Key: key, Set: sticky}}, conditions...)
			find = append(find, append(isSticky, rule.Goto{Chain: name}))
			rules = append(rules,
				rule.Rule{is, rule.LoadPriority{Key: key, Map: StickyIDMaps[0]}, remember},
				rule.Rule{is, rule.In{Key: key, Set: twoPools}, rule.LoadPriority{Key: key, Map: StickyIDMaps[1]}, remember})
		}
		l.chain(name, append(rules, giveBack)...)
	}
	recordBy("record-address", address)
	if l.uses(stickyNodePort) {
		recordBy("record-nodeport", nodePort, translated, rule.In{Key: address, Set: Frontends, Not: true})
	}
	l.chain("record", find...)

	var add []rule.Rule
	for _, records := range recordMaps(l.family) {
		add = append(add, rule.Rule{records.write(rule.Add, maxTimeout), rule.Goto{Chain: l.renew(records).Name}})
	}
	l.chain(remember.Chain, add...)
}

// renew gives a record its Service's timeout. A rule can write only a constant
// timeout, so each one in use has a rule. If they are many, they are spread over
// chains by the pool's id: a packet then meets few, and a change rewrites few.
func (l *layout) renew(records recordMap) *rule.Chain {
	chain := func(name string, inUse []int) *rule.Chain {
		var rules []rule.Rule
		for _, seconds := range inUse {
			hasTimeout := rule.In{Key: rule.Key{priority, constant(uint32(seconds))}, Set: timeouts}
			rules = append(rules, rule.Rule{hasTimeout, records.write(rule.Update, time.Duration(seconds)*time.Second), rule.Return{}})
		}
		return l.chain(name, rules...)
	}
	name := "renew-" + records.set.Name
	if all := l.inUse(affinityTimeout); len(all) <= timeoutGroups {
		return chain(name, all)
	}

	var groups [timeoutGroups][]int
	for _, f := range l.features {
		if f.family == l.family && f.kind == affinityTimeout {
			groups[f.group] = append(groups[f.group], f.n)
		}
	}
	var dispatch []rule.Rule
	for i, inUse := range groups {
		slices.Sort(inUse)
		group := chain(fmt.Sprintf("%s-%d", name, i), slices.Compact(inUse))
		inGroup := rule.HasPriority{Value: uint32(i), Mask: timeoutGroups - 1}
		dispatch = append(dispatch, rule.Rule{inGroup, rule.Goto{Chain: group.Name}})
	}
	return l.chain(name, dispatch...)
}

func tokenOf(endpoint netip.AddrPort) uint32 { return rule.HashOfDest(endpoint, math.MaxUint32) }

// borrowedToken is a token as the rules look it up. Its top bits say that the priority has to be given back.
func borrowedToken(token uint32) uint32 { return token&^uint32(borrowedMask) | uint32(borrowed) }

// token is a member of a pool with affinity.
type token struct {
	value   uint32
	backend uint16 // its index
}

// tokensOf is sorted by value. Of two endpoints with one token, the first gets
// the clients of both.
func tokensOf(pool plan.Backends) []token {
	tokens := make([]token, len(pool))
	for i, b := range pool {
		tokens[i] = token{borrowedToken(tokenOf(b.Target())), uint16(i)}
	}
	slices.SortFunc(tokens, func(a, b token) int {
		return cmp.Or(cmp.Compare(a.value, b.value), cmp.Compare(a.backend, b.backend))
	})
	return slices.CompactFunc(tokens, func(a, b token) bool { return a.value == b.value })
}

// recordKeys returns where a client's record for a pool may be, in the order of the rules.
func recordKeys(id uint32, client netip.Addr) [2]rule.Element {
	return [...]rule.Element{
		{Set: clients[model.FamilyOf(client)], ID: id, Frontend: model.Frontend{Addr: client},
			Number: rule.HashOfSource(client, math.MaxUint32)},
		{Set: overflowClients, ID: id, Number: rule.HashOfSource(client, overflowBuckets)},
	}
}

// Recall does what the rules do for a client of one pool, given a way to read
// the kernel's records. It reports false if the client would be balanced anew.
func (r *FrontendRules) Recall(
	pool plan.Pool, client netip.Addr, read func(rule.Element) (token uint32, left time.Duration),
) (endpoint netip.AddrPort, left time.Duration, ok bool) {
	if r.Affinity() == 0 {
		return endpoint, 0, false
	}
	own, other := recordKeys(r.stickyID(pool), client), recordKeys(r.stickyID(pool.Other()), client)
	for _, key := range append(own[:], other[:]...) {
		token, left := read(key)
		for _, b := range r.Port.Backends(pool) {
			if left > 0 && tokenOf(b.Target()) == token {
				return b.Target(), left, true
			}
		}
	}
	return endpoint, 0, false
}
