package foreign

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
)

// Action is what a rule does to a packet that it matches.
type Action string

// The actions that decide a packet's fate.
const (
	Accept  Action = "accept"
	Drop    Action = "drop"
	Reject  Action = "reject"
	DNAT    Action = "dnat"
	NoTrack Action = "notrack"

	jump, goTo, leave Action = "jump", "goto", "return"
	// undecided stands for a named verdict map, or a program that packets are queued to.
	undecided Action = "undecided"
)

// Rule is a rule, or with neither handle nor number the policy of its chain.
type Rule struct {
	Chain  Chain
	Handle uint64
	// Number is the rule's place in its chain, from 1.
	Number int
	// Text is close to what nft would print.
	Text   string
	Action Action
	// Packets is the count of its counter. It is zero in legacy iptables.
	Packets uint64

	// Target is the chain of a jump or goto.
	Target string

	matches []match
	// cases are the elements of an anonymous verdict map, each with one more match.
	cases []Rule
}

// DropPolicy stands for the policy of a chain that drops.
func DropPolicy(c Chain) Rule { return Rule{Chain: c, Text: "policy drop", Action: Drop} }

// String says where the rule is, as the table's own tool numbers it, and what it is.
func (r Rule) String() string {
	switch {
	case r.Handle == 0 && r.Number == 0:
		return fmt.Sprintf("%s (%s)", r.Chain, r.Text)
	case r.Chain.Table.IPTables() != "" && r.Number != 0:
		return fmt.Sprintf("%s, rule %d (%s)", r.Chain, r.Number, r.Text)
	}
	return fmt.Sprintf("%s, handle %d (%s)", r.Chain, r.Handle, r.Text)
}

// decoder follows a rule's expressions. A test always comes straight after the
// load that it is about, so one register is enough.
type decoder struct {
	Rule
	elements func(set string) []netfilter.Attributes

	proto     uint8 // the table's family, or the one that the rule has tested for
	words     []string
	comment   string
	loaded    match
	register  uint64                          // the one that holds it
	constants map[uint64]netfilter.Attributes // by register
}

func decodeRule(table Table, message netfilter.Attributes, elements func(set string) []netfilter.Attributes) Rule {
	d := decoder{elements: elements, proto: table.Proto, constants: map[uint64]netfilter.Attributes{}}
	d.Handle = message.Get(unix.NFTA_RULE_HANDLE).Number()
	// User data is a type, a length and a value. A comment has type 0, and comes first.
	if data := message.Get(unix.NFTA_RULE_USERDATA); len(data) > 2 && data[0] == 0 {
		d.comment = unix.ByteSliceToString(data[2:])
	}
	for name, data := range netfilter.Expressions(message) {
		d.expression(name, data)
	}
	return d.finish()
}

func (d *decoder) finish() Rule {
	if d.comment != "" {
		d.words = append(d.words, fmt.Sprintf("comment %q", d.comment))
	}
	d.Text = strings.Join(d.words, " ")
	return d.Rule
}

var (
	metaFields = map[uint64]field{
		unix.NFT_META_NFPROTO: ipFamily, unix.NFT_META_L4PROTO: protocol, unix.NFT_META_MARK: packetMark,
		unix.NFT_META_IIFNAME: inputName, unix.NFT_META_OIFNAME: outputName, unix.NFT_META_IIF: inputIndex,
	}
	connFields = map[uint64]field{unix.NFT_CT_STATE: connState, unix.NFT_CT_STATUS: connStatus}
)

func (d *decoder) expression(name string, data netfilter.Attributes) {
	switch name {
	case "payload", "meta", "ct", "fib", "rt", "socket", "numgen", "hash", "exthdr":
		d.load(name, data)
	case "counter":
		d.Packets = data.Get(unix.NFTA_COUNTER_PACKETS).Number()
	case "log", "byteorder", "dynset", "objref":
	case "bitwise":
		d.loaded.mask = data.Get(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE)
	case "cmp":
		d.compare(data.Get(unix.NFTA_CMP_OP).Number(), data.Get(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE))
	case "range":
		d.within(data.Get(unix.NFTA_RANGE_OP).Number() == unix.NFT_RANGE_NEQ, span{
			data.Get(unix.NFTA_RANGE_FROM_DATA, unix.NFTA_DATA_VALUE), data.Get(unix.NFTA_RANGE_TO_DATA, unix.NFTA_DATA_VALUE),
		})
	case "lookup":
		d.lookup(data)
	case "immediate":
		d.constants[data.Get(unix.NFTA_IMMEDIATE_DREG).Number()] = data.Get(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE)
		if verdict := data.Get(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT); verdict != nil {
			d.Action, d.Target = decodeVerdict(verdict)
			d.words = append(d.words, strings.TrimSpace(string(d.Action)+" "+d.Target))
		}
	case "reject", "notrack":
		d.act(Action(name), name)
	case "nat":
		d.nat(data)
	case "redir":
		d.act(DNAT, "redirect")
	case "masq":
		d.act(Accept, "masquerade")
	case "queue":
		d.act(undecided, name)
	case "match":
		d.xtMatch(data.Get(unix.NFTA_MATCH_NAME).String(),
			data.Get(unix.NFTA_MATCH_REV).Number(), data.Get(unix.NFTA_MATCH_INFO))
	case "target":
		d.xtTarget(data.Get(unix.NFTA_TARGET_NAME).String(), data.Get(unix.NFTA_TARGET_INFO))
	default:
		d.loaded = match{field: field("[" + name + "]")}
		d.add(d.loaded)
	}
}

func (d *decoder) load(name string, data netfilter.Attributes) {
	var f field
	switch name {
	case "payload":
		f = payloadField(data, d.proto)
	case "meta":
		f = metaFields[data.Get(unix.NFTA_META_KEY).Number()]
	case "ct":
		f = connFields[data.Get(unix.NFTA_CT_KEY).Number()]
	}
	d.loaded = match{field: cmp.Or(f, field("["+name+"]"))}
	d.register = data.Get(unix.NFTA_PAYLOAD_DREG).Number() // meta and ct use the same attribute number
}

func (d *decoder) add(m match) {
	d.matches = append(d.matches, m)
	d.words = append(d.words, m.String())
}

func (d *decoder) within(negated bool, spans ...span) {
	d.add(match{d.loaded.field, d.loaded.mask, spans, negated})
}

func (d *decoder) act(a Action, text string) {
	d.Action = a
	d.words = append(d.words, text)
}

func (d *decoder) compare(operator uint64, value []byte) {
	if d.loaded.field == bothPorts && operator == unix.NFT_CMP_EQ && len(value) == 4 {
		d.add(match{field: sourcePort, spans: []span{{value[:2], value[:2]}}})
		d.add(match{field: destPort, spans: []span{{value[2:], value[2:]}}})
		return
	}
	if d.loaded.field == ipFamily && operator == unix.NFT_CMP_EQ {
		d.proto = value[0]
	}
	s := span{value, value}
	switch operator {
	case unix.NFT_CMP_GTE, unix.NFT_CMP_LT:
		s.high = bytes.Repeat([]byte{0xff}, len(value))
	case unix.NFT_CMP_LTE, unix.NFT_CMP_GT:
		s.low = make([]byte, len(value))
	}
	// nft compiles a range to ">= low" and then "<= high".
	if last := len(d.matches) - 1; operator == unix.NFT_CMP_LTE && d.loaded.spans != nil {
		s.low = d.loaded.spans[0].low
		d.matches, d.words = d.matches[:last], d.words[:len(d.words)-1]
	}
	if operator == unix.NFT_CMP_GTE {
		d.loaded.spans = []span{s}
	}
	d.within(operator == unix.NFT_CMP_NEQ || operator == unix.NFT_CMP_LT || operator == unix.NFT_CMP_GT, s)
}

// lookup decodes a set lookup. It reads the elements of an anonymous set, such as "{ 80, 443 }", unless they are
// intervals or concatenations. For any other set, the result of the match is unknown.
func (d *decoder) lookup(data netfilter.Attributes) {
	set, register := data.Get(unix.NFTA_LOOKUP_SET).String(), data.Get(unix.NFTA_LOOKUP_DREG)
	negated := data.Get(unix.NFTA_LOOKUP_FLAGS).Number()&unix.NFT_LOOKUP_F_INV != 0
	isVerdictMap := register != nil && register.Number() == unix.NFT_REG_VERDICT
	isConcatenation := data.Get(unix.NFTA_LOOKUP_SREG).Number() != d.register
	if isConcatenation {
		d.loaded = match{field: "[...] . " + d.loaded.field}
	}
	shown := "@" + set
	var elements []netfilter.Attributes
	if strings.HasPrefix(set, "__") {
		shown, elements = "{ ... }", d.elements(set)
	}
	var spans []span
	for _, e := range elements {
		key := e.Get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)
		if isConcatenation || e.Get(unix.NFTA_SET_ELEM_FLAGS).Number() != 0 {
			spans, d.cases = nil, nil
			break
		}
		spans = append(spans, span{key, key})
		if isVerdictMap {
			c := Rule{matches: append(slices.Clone(d.matches), match{d.loaded.field, d.loaded.mask, []span{{key, key}}, false})}
			c.Action, c.Target = decodeVerdict(e.Get(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VERDICT))
			d.cases = append(d.cases, c)
		}
	}
	slices.SortFunc(spans, func(a, b span) int { return bytes.Compare(a.low, b.low) })
	switch {
	case isVerdictMap:
		d.act(undecided, fmt.Sprintf("%s vmap %s", d.loaded.field, shown))
	case len(spans) > 0:
		d.within(negated, spans...)
	case negated:
		d.add(match{field: d.loaded.field + field(" != "+shown)})
	default:
		d.add(match{field: d.loaded.field + field(" "+shown)})
	}
}

func (d *decoder) nat(data netfilter.Attributes) {
	if data.Get(unix.NFTA_NAT_TYPE).Number() != unix.NFT_NAT_DNAT {
		d.act(Accept, "snat")
		return
	}
	addr := d.constants[data.Get(unix.NFTA_NAT_REG_ADDR_MIN).Number()].Addr()
	port := d.constants[data.Get(unix.NFTA_NAT_REG_PROTO_MIN).Number()].Number()
	switch {
	case !addr.IsValid():
		d.act(DNAT, "dnat")
	case port == 0:
		d.act(DNAT, "dnat to "+addr.String())
	default:
		d.act(DNAT, "dnat to "+netip.AddrPortFrom(addr, uint16(port)).String())
	}
}

func decodeVerdict(verdict netfilter.Attributes) (action Action, chain string) {
	actions := map[int32]Action{
		netfilter.VerdictAccept: Accept, netfilter.VerdictDrop: Drop,
		unix.NFT_JUMP: jump, unix.NFT_GOTO: goTo, unix.NFT_RETURN: leave,
	}
	return actions[int32(verdict.Get(unix.NFTA_VERDICT_CODE).Number())], verdict.Get(unix.NFTA_VERDICT_CHAIN).String()
}

// payloadField names a payload load by its offset and size. The family may be unknown, as in an inet table. That is
// mostly no matter, because the fields that rules commonly test have different offsets in IPv4 and IPv6.
func payloadField(data netfilter.Attributes, proto uint8) field {
	base, offset := data.Get(unix.NFTA_PAYLOAD_BASE).Number(), data.Get(unix.NFTA_PAYLOAD_OFFSET).Number()
	size := data.Get(unix.NFTA_PAYLOAD_LEN).Number()
	var f field
	switch {
	case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && size == 2:
		f = map[uint64]field{0: sourcePort, 2: destPort}[offset]
	case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && size == 4 && offset == 0:
		f = bothPorts
	case base == unix.NFT_PAYLOAD_NETWORK_HEADER && size == 1 && (offset == 9 || offset == 6):
		f = protocol
	case base == unix.NFT_PAYLOAD_NETWORK_HEADER && offset == 8 && proto == unix.NFPROTO_IPV4:
		// This is the TTL, which is where IPv6 has the start of the source address.
	case base == unix.NFT_PAYLOAD_NETWORK_HEADER:
		f = map[uint64]field{12: sourceAddr4, 16: destAddr4, 8: sourceAddr6, 24: destAddr6}[offset]
	}
	if f.isAddress() && size > uint64(f.addressSize()) {
		return ""
	}
	return f
}
