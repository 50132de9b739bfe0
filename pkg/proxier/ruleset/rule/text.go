package rule

import (
	"bufio"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Write prints, as input for nft -f, the tables that d builds from nothing.
func Write(w io.Writer, d *Delta, generation int) error {
	out := bufio.NewWriter(w)
	for _, family := range model.Families {
		if slices.ContainsFunc(d.PutChains, func(c Change[*Chain]) bool { return c.Family == family }) {
			Table{family, generation}.write(out, d)
		}
	}
	return out.Flush()
}

func (t Table) write(out *bufio.Writer, d *Delta) {
	elements := map[*Set][]string{}
	for _, e := range d.Add {
		if e.Family == t.Family {
			elements[e.Object.Set] = append(elements[e.Object.Set], t.Element(e.Object))
		}
	}
	fmt.Fprintf(out, "table %s %s {\n", t.ip(), TableName)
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
	if s.Jumps {
		kind, declaration = "map", declaration+" : verdict"
	} else if s.Value != nil {
		kind, declaration = "map", declaration+" : "+join(s.Value, " . ", column)
	}

	fmt.Fprintf(out, "\t%s %s {\n\t\t%s %s\n", kind, t.SetName(s), keyword, declaration)
	switch {
	case s.Intervals():
		fmt.Fprint(out, "\t\tflags interval\n")
	case s.Records:
		fmt.Fprintf(out, "\t\tflags dynamic,timeout\n\t\tsize %d\n", MaxRecords)
	case s.Counters:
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

// Element returns e as nft writes it.
func (t Table) Element(e Element) string {
	text := e.Key()
	if e.Comment != "" {
		text += " comment " + strconv.Quote(e.Comment)
	}
	if e.Set.Jumps {
		return text + " : jump " + t.Qualify(e.Chain)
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
	case AddrColumn:
		return e.Frontend.Addr.String()
	case ProtocolColumn:
		return strings.ToLower(e.Frontend.Protocol.String())
	case PortColumn:
		return fmt.Sprint(e.Frontend.Port)
	case NumberColumn:
		return fmt.Sprint(e.Number)
	case RangeColumn:
		return prefixText(e.Range)
	case TargetAddrColumn:
		return e.Target.Addr().String()
	default:
		return fmt.Sprint(e.Target.Port())
	}
}

func (t Table) columnType(c Column) string {
	switch c.Field().Source {
	case Protocol:
		return "inet_proto"
	case DestPort:
		return "inet_service"
	default:
		return strings.ToLower(t.Family.String()) + "_addr"
	}
}

func (t Table) ip() string { return model.PerFamily[string]{"ip", "ip6"}[t.Family] }

func (f Field) text(t Table) string {
	switch f.Source {
	case SourceAddr:
		return t.ip() + " saddr"
	case DestAddr:
		return t.ip() + " daddr"
	case AnyAddr:
		return t.ip() + " daddr & " + t.Family.Unspecified().String()
	case Protocol:
		return "meta l4proto"
	case DestPort:
		return "th dport"
	case OriginalDestAddr:
		return "ct original " + t.ip() + " daddr"
	case OriginalDestPort:
		return "ct original proto-dst"
	case Random:
		return fmt.Sprintf("numgen random mod %d", f.N)
	case SourceHash:
		return fmt.Sprintf("jhash %s saddr mod %d seed %#x", t.ip(), f.N, HashSeed)
	default:
		return fmt.Sprintf("numgen inc mod 1 offset %d", f.N)
	}
}

func (k Key) text(t Table) string { return join(k, " . ", func(f Field) string { return f.text(t) }) }

func (s In) text(t Table) string { return s.Key.text(t) + operator(s.Not) + "@" + t.SetName(s.Set) }

func (s InPrefix) text(t Table) string {
	return Field{Source: s.Field}.text(t) + operator(s.Not) + prefixText(s.Prefix)
}

func (s IsLocal) text(Table) string {
	if s.Field == SourceAddr {
		return "fib saddr type local"
	}
	return "fib daddr type local"
}

func (s FromInterface) text(Table) string {
	if s.IsPrefix {
		s.Name += "*"
	}
	return "iifname" + operator(s.Not) + strconv.Quote(s.Name)
}

func (s Conn) text(Table) string {
	key := [...]string{"state", "state", "status", "status"}[s.Flag]
	flag := [...]string{"new", "invalid", "dnat", "confirmed"}[s.Flag]
	if s.Not {
		flag = "! " + flag
	}
	return "ct " + key + " " + flag
}

func (s DNAT) text(t Table) string {
	if s.Port != 0 {
		return fmt.Sprintf("dnat to %s map @%s : %d", s.Key.text(t), t.SetName(s.Map), s.Port)
	}
	return fmt.Sprintf("dnat %s to %s map @%s", t.ip(), s.Key.text(t), t.SetName(s.Map))
}

func (s Remember) text(t Table) string {
	return fmt.Sprintf("update @%s { %s saddr timeout %.0fs : %[2]s daddr }", t.SetName(s.Map), t.ip(), s.Timeout.Seconds())
}

func (s IsProtocol) text(Table) string { return "meta l4proto " + strings.ToLower(s.Protocol.String()) }
func (s IsPort) text(Table) string     { return fmt.Sprintf("th dport %d", s.Port) }
func (s HasMark) text(Table) string    { return fmt.Sprintf("meta mark & %#x != 0", s.Bit) }
func (s SetMark) text(Table) string    { return fmt.Sprintf("meta mark set meta mark | %#x", s.Bit) }
func (s FlipMark) text(Table) string   { return fmt.Sprintf("meta mark set meta mark ^ %#x", s.Bit) }
func (Masquerade) text(Table) string   { return "masquerade fully-random" }
func (s Dispatch) text(t Table) string { return s.Key.text(t) + " vmap @" + t.SetName(s.Map) }
func (s Jump) text(t Table) string     { return "jump " + t.Qualify(s.Chain) }
func (s Goto) text(t Table) string     { return "goto " + t.Qualify(s.Chain) }
func (Return) text(Table) string       { return "return" }
func (Drop) text(Table) string         { return "drop" }
func (Reject) text(Table) string       { return "reject" }

func operator(not bool) string {
	if not {
		return " != "
	}
	return " "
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
