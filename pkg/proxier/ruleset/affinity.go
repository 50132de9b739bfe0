package ruleset

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// ClientIP affinity sends a client to the endpoint that it had last time. The rules do all of it: packets write and
// read the records, and the daemon only supplies the maps around them. There are three terms:
//
//   - A sticky id stands for one pool of one Service port. All frontends of the port have the same ids, so a client
//     gets the same pod by way of the ClusterIP and of the NodePort. stickyids.go hands them out.
//   - A token is the hash of an endpoint's address and port: see [plan.Token].
//   - A record maps a client and a sticky id to a token, and expires after the Service's timeout.
//
// A client's first connection is balanced as usual. After DNAT, [layout.record] hashes the new destination and writes
// the record. For later connections, [layout.recall] makes three lookups, and keeps each result in the packet's
// priority:
//
//	sticky-ids   frontend              ->  sticky id   written by the daemon
//	clients      client and sticky id  ->  token       written by packets
//	tokens       frontend and token    ->  endpoint    written by the daemon
//
// When an endpoint leaves a pool, the daemon deletes its token. The third lookup then misses, so the rules delete the
// record and balance the client anew. That is why a record holds a token and not the endpoint itself: the daemon
// never has to search a million records for those of one pod.
//
// A port has two sticky ids, one for its Cluster pool and one for its Local pool. A client with no record under the
// one is looked up under the other. So it keeps its endpoint when a traffic policy changes, if the new pool has that
// endpoint too.
//
// Records stay in the kernel across restarts and upgrades. So the maps of records, and the way in which sticky ids
// and tokens are computed, must not change.

const (
	// maxClients is the size of the map clients, which has a record for each client and sticky id.
	maxClients = 1 << 20
	// When that map is full, new records go to overflow-clients. There a client is known only by a hash with
	// overflowBuckets values, so one flooded Service can fill only a small part of that map. Clients with
	// the same hash share an endpoint, but none loses its affinity.
	overflowBuckets = 1 << 16
	maxOverflow     = 1 << 24

	// maxTimeout is the longest affinity timeout that the API allows. A record is created with it, and then at once
	// renewed with its Service's timeout. That is because nft cannot load a saved record that has more time left than
	// it was created with, as one would have after its Service's timeout was raised.
	maxTimeout = 24 * time.Hour
	// timeoutGroups is the number of chains over which [layout.renew] spreads its rules, once there are more
	// different timeouts than that. It must be a power of two.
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

	// IPv6 clients are known by a 32-bit hash, because nft 1.0.6 cannot list a rule that writes an IPv6 address and
	// an id as one key.
	clients = model.PerFamily[*rule.Set]{
		clientsMap("clients", []rule.Column{rule.AddrColumn, rule.IDColumn}, maxClients),
		clientsMap("clients", hashedClientKey, maxClients),
	}
	overflowClients = clientsMap("overflow-clients", hashedClientKey, maxOverflow)

	// tokenOfPacket is the token of a packet's destination, which after DNAT is its endpoint.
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

// recordMaps returns the maps of records, in the order in which the rules try them.
func recordMaps(family model.Family) [2]recordMap {
	client := model.PerFamily[rule.Field]{saddr, {Source: rule.SourceHash, N: math.MaxUint32}}[family]
	return [...]recordMap{
		{clients[family], rule.Key{client, priority}},
		{overflowClients, rule.Key{{Source: rule.SourceHash, N: overflowBuckets}, priority}},
	}
}

// recall returns the rules that send a client to the endpoint of its record. If that endpoint has left the pool, they
// delete the record. A packet that they do not translate ends up with its pool's handle again, to be balanced.
func (l *layout) recall(role poolRole, s scope) []rule.Rule {
	if !l.uses(affinityTimeout) {
		return nil
	}
	// An outside client of a Local policy uses the Local pool, which is the port's other pool. So for that role the
	// two maps swap places.
	own := rule.LoadPriority{Key: s.key(), Map: StickyIDMaps[role]}
	other := rule.LoadPriority{Key: s.key(), Map: StickyIDMaps[1-role]}
	follow := func(id rule.LoadPriority, records recordMap) rule.Rule {
		return rule.Rule{
			id, rule.LoadPriority{Key: records.key, Map: records.set}, setBits(borrowedMask, borrowed),
			rule.DNAT{Key: s.key(priority), Map: tokenMaps[role]},
		}
	}
	// A frontend also gets here if it has only counters.
	rules := []rule.Rule{when(l.uses(counting), s.notIn(sticky), rule.Goto{Chain: "balance"})}
	for _, records := range recordMaps(l.family) {
		rules = append(rules, follow(own, records), rule.Rule{own, records.forget()})
	}
	for _, records := range recordMaps(l.family) {
		rules = append(rules, follow(other, records))
	}
	return append(rules, reloadPool(role, s))
}

// forget deletes a client's record. The value is a dummy, which the kernel demands for any write to a map: see
// nft_dynset_init in
// https://github.com/torvalds/linux/blob/037dd1308c6dfa64edd2dfcd1b8177a3f484a124/net/netfilter/nft_dynset.c.
func (m recordMap) forget() rule.Write {
	return rule.Write{Op: rule.Delete, Set: m.set, Key: m.key, Value: rule.Key{priority}}
}

// reloadPool gives a packet its pool's handle again. The lookup misses if a commit has just deleted the frontend. So
// the rule first resets the priority, or a sticky id or a token left in it could be taken for the handle of another
// pool.
func reloadPool(role poolRole, s scope) rule.Rule {
	return rule.Rule{rule.SetPriority{Value: uint32(borrowed)}, loadPool(role, s)}
}

// reassign returns the rule for a SYN that an endpoint has refused, and for which the daemon has chosen another (see
// retry.go). With affinity, the client's record is deleted before that choice is followed. The client then sticks to
// the new endpoint, and does not move a second time when the refusing one leaves the pool.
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

// record writes the chains that record the endpoint of a new connection, under the id of each pool that its port
// uses. They run after DNAT, so they find the frontend by the original destination in the conntrack entry.
func (l *layout) record() {
	if !l.uses(affinityTimeout) {
		return
	}
	l.keepPriority(toRecord)
	address, nodePort := byAddress.dialled(), l.byNodePort().dialled()
	remember := rule.Jump{Chain: "remember"}
	// recordBy writes the chain for one scope, and returns the rules that lead there.
	recordBy := func(name string, key rule.Key, conditions ...rule.Statement) (find []rule.Rule) {
		rules := []rule.Rule{{rule.Jump{Chain: toRecord.saveChain()}}}
		for _, protocol := range model.Protocols {
			// Each protocol has its own rules, because nft knows the type of the original port only after a protocol
			// match.
			is := rule.IsProtocol{Protocol: protocol}
			isSticky := append(rule.Rule{is, rule.In{Key: key, Set: sticky}}, conditions...)
			find = append(find, append(isSticky, rule.Goto{Chain: name}))
			rules = append(rules,
				rule.Rule{is, rule.LoadPriority{Key: key, Map: StickyIDMaps[0]}, remember},
				rule.Rule{is, rule.In{Key: key, Set: twoPools}, rule.LoadPriority{Key: key, Map: StickyIDMaps[1]}, remember})
		}
		l.chain(name, append(rules, rule.Rule{rule.Goto{Chain: toRecord.restoreChain()}})...)
		return find
	}
	find := recordBy("record-address", address)
	if l.uses(stickyNodePort) {
		// Every first packet comes here, so only those that may be for a NodePort get a second lookup.
		byPort := l.chain("record-by-port", recordBy("record-nodeport", nodePort, rule.In{Key: address, Set: Frontends, Not: true})...)
		for _, p := range l.ofFamily(l.NodePorts) {
			find = append(find, append(within(rule.OriginalDestAddr, p), translated, rule.Goto{Chain: byPort.Name}))
		}
	}
	l.chain("record", find...)

	var add []rule.Rule
	for _, records := range recordMaps(l.family) {
		add = append(add, rule.Rule{records.write(rule.Add, maxTimeout), rule.Goto{Chain: l.renew(records).Name}})
	}
	l.chain(remember.Chain, add...)
}

// renew writes the chain that restarts a record's timer with its Service's timeout, and returns it.
//
// A rule can write only a constant timeout. So each timeout in use has a rule, and the set timeouts says which of
// them applies to a sticky id. If there are many, the rules are spread over chains by the low bits of the id. A
// packet then passes only a few rules, and a new timeout rewrites only one short chain.
func (l *layout) renew(records recordMap) *rule.Chain {
	chain := func(name string, inUse []int) *rule.Chain {
		var rules []rule.Rule
		for _, seconds := range inUse {
			hasTimeout := rule.In{Key: rule.Key{priority, constant(uint32(seconds))}, Set: timeouts}
			restart := records.write(rule.Update, time.Duration(seconds)*time.Second)
			rules = append(rules, rule.Rule{hasTimeout, restart, rule.Return{}})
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

// borrowedToken returns a token as the maps of tokens hold it. The rules overwrite its top bits with [borrowed]
// before the lookup. The packet keeps that priority after DNAT, and the filter chain restores only one that has those
// bits.
func borrowedToken(token uint32) uint32 { return token&^uint32(borrowedMask) | uint32(borrowed) }

// memberTokens holds the tokens of some members of a pool.
type memberTokens struct {
	pool plan.Backends
	// Each number has a token in its upper half, and the member's index in its lower. A huge Service has a million,
	// and plain numbers are sorted without a call for each comparison.
	sorted []uint64
}

// tokensOnlyIn returns the tokens of those members of a pool that another lacks. The plan has seen to it that a pool's
// tokens all differ.
func tokensOnlyIn(pool, other plan.Backends) memberTokens {
	t := memberTokens{pool: pool}
	for i, match := range pool.Match(other) {
		if match < 0 {
			t.sorted = append(t.sorted, uint64(borrowedToken(plan.Token(pool[i].Target())))<<32|uint64(i))
		}
	}
	slices.Sort(t.sorted)
	return t
}

func (t memberTokens) token(i int) uint32 { return uint32(t.sorted[i] >> 32) }

func (t memberTokens) target(i int) netip.AddrPort { return t.pool[uint32(t.sorted[i])].Target() }

// recordKeys returns the keys under which a client's record may be, one for each of [recordMaps].
func recordKeys(id uint32, client netip.Addr) [2]rule.Element {
	return [...]rule.Element{
		{Set: clients[model.FamilyOf(client)], ID: id, Frontend: model.Frontend{Addr: client},
			Number: rule.HashOfSource(client, math.MaxUint32)},
		{Set: overflowClients, ID: id, Number: rule.HashOfSource(client, overflowBuckets)},
	}
}

// Recall says where the rules would send a client of one pool, and for how much longer. read looks up a record in the
// kernel, and returns zero time left if there is none. Recall reports false if the client would be balanced anew.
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
			if left > 0 && borrowedToken(plan.Token(b.Target())) == borrowedToken(token) {
				return b.Target(), left, true
			}
		}
	}
	return endpoint, 0, false
}
