package rule

import (
	"bufio"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Print writes, as input for nft -f, the tables that d builds from nothing.
func Print(w io.Writer, d *Delta, generation int) error {
	out := bufio.NewWriter(w)
	for _, family := range model.Families {
		if slices.ContainsFunc(d.PutChains, func(c Change[*Chain]) bool { return c.Family == family }) {
			Table{d.Table, family, generation}.write(out, d)
		}
	}
	return out.Flush()
}

func (t Table) write(out *bufio.Writer, d *Delta) {
	elements := map[*Set][]string{}
	for _, e := range d.Add {
		if e.Family == t.Family {
			elements[e.Object.Set] = append(elements[e.Object.Set], e.Object.String())
		}
	}
	fmt.Fprintf(out, "table %s %s {\n", t.ip(), t.Name)
	for _, s := range d.AddSets {
		if s.Family == t.Family {
			t.writeSet(out, s.Object, elements[s.Object])
		}
	}
	for _, c := range d.PutChains {
		if c.Family == t.Family {
			t.writeChain(out, c.Object)
		}
	}
	fmt.Fprint(out, "}\n")
}

func (t Table) writeSet(out *bufio.Writer, s *Set, elements []string) {
	keyword, column := "type", t.columnType
	if s.Typeof() {
		keyword, column = "typeof", func(c Column) string { return c.Field().text(t) }
	}
	kind, declaration := "set", join(s.Key, " . ", column)
	if s.Value != nil {
		kind, declaration = "map", declaration+" : "+join(s.Value, " . ", column)
	}

	fmt.Fprintf(out, "\t%s %s {\n\t\t%s %s\n", kind, t.SetName(s), keyword, declaration)
	if s.Size != 0 {
		fmt.Fprintf(out, "\t\tsize %d\n", s.Size)
	}
	if s.Dynamic {
		fmt.Fprint(out, "\t\tflags dynamic,timeout\n")
	}
	if s.Counters {
		fmt.Fprint(out, "\t\tcounter\n")
	}
	if s.Comment != "" {
		fmt.Fprintf(out, "\t\tcomment %q\n", s.Comment)
	}
	if len(elements) > 0 {
		fmt.Fprintf(out, "\t\telements = {\n\t\t\t%s\n\t\t}\n", strings.Join(elements, ",\n\t\t\t"))
	}
	fmt.Fprint(out, "\t}\n\n")
}

func (t Table) writeChain(out *bufio.Writer, c *Chain) {
	fmt.Fprintf(out, "\tchain %s {\n", t.ChainName(c))
	if h := c.Hook; h != nil {
		point := [...]string{"prerouting", "input", "forward", "output", "postrouting"}[h.Point]
		fmt.Fprintf(out, "\t\ttype %s hook %s priority %d; policy accept;\n", h.Type(), point, h.Priority)
	}
	for _, r := range c.Rules {
		fmt.Fprintf(out, "\t\t%s\n", join(r, " ", func(s Statement) string { return s.text(t) }))
	}
	fmt.Fprint(out, "\t}\n\n")
}

// String returns e as nft writes it.
func (e Element) String() string {
	text := e.Key()
	if e.Comment != "" {
		text += " comment " + strconv.Quote(e.Comment)
	}
	if e.Set.Value != nil {
		return text + " : " + join(e.Set.Value, " . ", e.column)
	}
	return text
}

// Key returns e's key as nft writes it.
func (e Element) Key() string { return join(e.Set.Key, " . ", e.column) }

func (e Element) column(c Column) string {
	switch c {
	case ProtocolColumn:
		return strings.ToLower(e.Frontend.Protocol.String())
	case PortColumn:
		return strconv.Itoa(int(e.Frontend.Port))
	case TargetPortColumn:
		return strconv.Itoa(int(e.Target.Port()))
	case NumberColumn:
		return strconv.FormatUint(uint64(e.Number), 10)
	case IDColumn:
		return priorityText(e.ID)
	case TokenColumn:
		return priorityText(e.Token)
	case PriorityColumn:
		return priorityText(e.Priority)
	default:
		return e.Addr(c).String()
	}
}

func priorityText(value uint32) string { return fmt.Sprintf("%x:%x", value>>16, value&0xffff) }

func (t Table) columnType(c Column) string {
	switch c.Field().Source {
	case Protocol:
		return "inet_proto"
	case DestPort:
		return "inet_service"
	case MetaPriority:
		return "classid"
	default:
		return strings.ToLower(t.Family.String()) + "_addr"
	}
}

func (t Table) ip() string { return model.PerFamily[string]{"ip", "ip6"}[t.Family] }

func (f Field) text(t Table) string {
	text := f.unmasked(t)
	if f.And.IsValid() {
		text += " & " + f.And.String()
	}
	if f.Source == MetaPriority && f.N != 0 {
		text += " & " + priorityText(f.N)
	}
	if f.Or.IsValid() {
		text += " | " + f.Or.String()
	}
	return text
}

func (f Field) unmasked(t Table) string {
	switch f.Source {
	case SourceAddr:
		return t.ip() + " saddr"
	case DestAddr:
		return t.ip() + " daddr"
	case OriginalDestAddr:
		return "ct original " + t.ip() + " daddr"
	case Protocol:
		return "meta l4proto"
	case SourcePort:
		return "th sport"
	case DestPort:
		return "th dport"
	case OriginalDestPort:
		return "ct original proto-dst"
	case Random:
		return fmt.Sprintf("numgen random mod %d", f.N)
	case Constant:
		return fmt.Sprintf("numgen random mod 1 offset %d", f.N)
	case SourceHash:
		return fmt.Sprintf("jhash %s saddr mod %d seed %#x", t.ip(), f.N, HashSeed)
	case DestHash:
		return fmt.Sprintf("jhash %s daddr . th dport mod %d seed %#x", t.ip(), f.N, HashSeed)
	case OriginalDestHash:
		return fmt.Sprintf("jhash ct original %s daddr . ct original proto-dst mod %d seed %#x", t.ip(), f.N, HashSeed)
	case FlowHash:
		return fmt.Sprintf("jhash %s mod %d seed %#x", OriginalFlow[t.Family].text(t), f.N, HashSeed)
	case Sequence:
		return "tcp sequence"
	case Acknowledged:
		return "tcp ackseq"
	case IPv4ID:
		return "ip id"
	default:
		return "meta priority"
	}
}

func (k Key) text(t Table) string { return join(k, " . ", func(f Field) string { return f.text(t) }) }

func (s In) text(t Table) string { return s.Key.text(t) + operator(s.Not) + "@" + t.SetName(s.Set) }

func (s InPrefix) text(t Table) string {
	return Field{Source: s.Field}.text(t) + operator(s.Not) + prefixText(s.Prefix)
}

func (s IsLocal) text(Table) string {
	key := "daddr"
	if s.Field == SourceAddr {
		key = "saddr"
	}
	if s.OnInput {
		key += " . iif"
	}
	return "fib " + key + " type local"
}

func (s FromInterface) text(Table) string {
	if s.IsPrefix {
		s.Name += "*"
	}
	return "iifname" + operator(s.Not) + strconv.Quote(s.Name)
}

func (s Conn) text(Table) string {
	key := "status"
	if s.Flag == New {
		key = "state"
	}
	flag := [...]string{"new", "dnat", "confirmed", "seen-reply", "assured", "dying"}[s.Flag]
	if s.Not {
		flag = "! " + flag
	}
	return "ct " + key + " " + flag
}

func (s DNAT) text(t Table) string {
	text := fmt.Sprintf("dnat %s to %s map @%s", t.ip(), s.Key.text(t), t.SetName(s.Map))
	if s.PortMap != nil {
		text += fmt.Sprintf(" : %s map @%s", s.PortKey.text(t), t.SetName(s.PortMap))
	}
	return text
}

func (s LoadPriority) text(t Table) string {
	return fmt.Sprintf("meta priority set %s map @%s", s.Key.text(t), t.SetName(s.Map))
}

func (s Write) text(t Table) string {
	element := s.Key.text(t)
	if s.Timeout%time.Second > 0 {
		element += fmt.Sprintf(" timeout %dms", s.Timeout.Milliseconds())
	} else if s.Timeout > 0 {
		element += fmt.Sprintf(" timeout %.0fs", s.Timeout.Seconds())
	}
	if s.Value != nil {
		element += " : " + s.Value.text(t)
	}
	return fmt.Sprintf("%s @%s { %s }", [...]string{"add", "update", "delete"}[s.Op], t.SetName(s.Set), element)
}

func (s Limit) text(Table) string {
	return fmt.Sprintf("limit rate %d/second burst %d packets", s.PerSecond, s.Burst)
}

func (s IsOriginalPort) text(Table) string { return fmt.Sprintf("ct original proto-dst %d", s.Port) }

func (s HasPriority) text(t Table) string {
	return Field{Source: MetaPriority, N: s.Mask}.text(t) + comparison(s.Not) + priorityText(s.Value)
}

func (s OneIn) text(t Table) string {
	return Field{Source: Random, N: s.N}.text(t) + comparison(s.Not) + "0"
}

func (s SetPriority) text(t Table) string {
	value := priorityText(s.Value)
	kept := Field{Source: MetaPriority, N: s.Keep}.text(t)
	if s.Keep != 0 && s.Value != 0 {
		value = kept + " | " + value
	} else if s.Keep != 0 {
		value = kept
	}
	return "meta priority set " + value
}

func (s HasTag) text(Table) string {
	return fmt.Sprintf("ct mark & %#x == %#x", s.Tag.Mask(), uint32(s.Tag))
}

func (s SetTag) text(Table) string {
	return fmt.Sprintf("ct mark set ct mark & %#x | %#x", ^uint32(model.TagMask), uint32(s.Tag))
}

func (s Log) text(Table) string         { return fmt.Sprintf("log group %d snaplen %d", s.Group, s.SnapLen) }
func (IsRefusal) text(Table) string     { return "tcp flags == rst | ack" }
func (s StoreMark) text(t Table) string { return "meta mark set " + s.Field.text(t) }
func (NoTrack) text(Table) string       { return "notrack" }
func (IsSYN) text(Table) string         { return "tcp flags & (syn | ack) == syn" }
func (IsReply) text(Table) string       { return "ct direction reply" }
func (IsRequest) text(Table) string     { return "ct direction original" }
func (s IsProtocol) text(Table) string  { return "meta l4proto " + strings.ToLower(s.Protocol.String()) }
func (s HasMark) text(Table) string {
	return fmt.Sprintf("meta mark & %#x%s0", s.Bit, comparison(!s.Not))
}
func (s SetMark) text(Table) string  { return fmt.Sprintf("meta mark set meta mark | %#x", s.Bit) }
func (s FlipMark) text(Table) string { return fmt.Sprintf("meta mark set meta mark ^ %#x", s.Bit) }
func (Masquerade) text(Table) string { return "masquerade fully-random" }
func (s Jump) text(t Table) string   { return "jump " + t.Qualify(s.Chain) }
func (s Goto) text(t Table) string   { return "goto " + t.Qualify(s.Chain) }
func (Return) text(Table) string     { return "return" }
func (Accept) text(Table) string     { return "accept" }
func (Drop) text(Table) string       { return "drop" }
func (Reject) text(Table) string     { return "reject" }
func (Reset) text(Table) string      { return "reject with tcp reset" }

func operator(not bool) string {
	if not {
		return " != "
	}
	return " "
}

func comparison(not bool) string {
	if not {
		return " != "
	}
	return " == "
}

func prefixText(p netip.Prefix) string {
	if p.IsSingleIP() {
		return p.Addr().String()
	}
	return p.String()
}

func join[T any](items []T, separator string, text func(T) string) string {
	parts := make([]string, len(items))
	for i, item := range items {
		parts[i] = text(item)
	}
	return strings.Join(parts, separator)
}
