package iptables

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// site is table filter of one back end and family, on a node of its own.
type site struct {
	*testing.T
	node *lab.Node
	id   ID
}

func eachSite(t *testing.T, test func(site)) {
	for _, backend := range Backends {
		for _, family := range model.Families {
			id := ID{backend, family, Filter}
			t.Run(id.Program(), func(t *testing.T) { test(site{t, lab.New(t).AddNode("node"), id}) })
		}
	}
}

func (s site) do(f func(*Conn) error) error {
	return s.node.NS.Do(func() error {
		conn := new(Conn)
		defer conn.Close()
		return f(conn)
	})
}

func (s site) edit(chains []string, plan Plan) (changed bool) {
	s.Helper()
	lab.Must(s, s.do(func(c *Conn) (err error) {
		changed, err = c.Edit(s.Context(), s.id, chains, plan)
		return err
	}))
	return changed
}

func (s site) ensure(o OwnedChain) (changed bool) { return s.edit(o.Chains(), o.Ensure) }

func (s site) restore(rules string) {
	s.Helper()
	s.node.Feed("*filter\n"+rules+"\nCOMMIT\n", s.id.Program()+"-restore", "--noflush", "--counters")
}

// listing returns the rules as a program lists them.
func (s site) listing(program string, args ...string) (rules []string) {
	s.Helper()
	for line := range strings.Lines(s.node.Run(lab.Tool(s, program), args...)) {
		if strings.Contains(line, "-A ") {
			rules = append(rules, strings.TrimSpace(line))
		}
	}
	return rules
}

func (s site) saved(args ...string) []string { return s.listing(s.id.Program()+"-save", args...) }

func (s site) want(what string, got, want []string) {
	s.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		s.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// everything has each match and target that can be written, and says how iptables shows it.
func (s site) everything() (OwnedChain, []string) {
	prefix := netip.MustParsePrefix(model.PerFamily[string]{"127.0.0.0/8", "fd00::/20"}[s.id.Family])
	frontend := model.Frontend{Addr: prefix.Addr().Next(), Port: 80, Protocol: model.UDP}
	chain := OwnedChain{Name: "OURS", Hooks: []string{Input}, JumpComment: "to ours", Rules: []Rule{
		{Match: Match{States: Invalid}, Target: Drop},
		{Match: Match{Mark: 0x4000}, Comment: "marked", Target: Accept},
		{Match: Match{TCPPort: 31000}, Target: Accept},
		{Match: Match{Source: prefix, NotSource: true, Destination: prefix, States: DNAT, NotStates: true}, Target: Drop},
		{Match: Match{States: DNAT, Original: frontend}, Target: Return},
		{Match: Match{States: DNAT, Original: model.NodePort(s.id.Family, model.TCP, 30000)}, Target: Accept},
		{Target: SetMark, Bits: 0x4000},
		{Match: Match{Tag: model.TagReject}, Target: Reset},
	}}
	return chain, []string{
		`-A INPUT -m comment --comment "to ours" -j OURS`,
		"-A OURS -m conntrack --ctstate INVALID -j DROP",
		"-A OURS -m comment --comment marked -m mark --mark 0x4000/0x4000 -j ACCEPT",
		"-A OURS -p tcp -m tcp --dport 31000 -j ACCEPT",
		fmt.Sprintf("-A OURS ! -s %s -d %[1]s -m conntrack ! --ctstate DNAT -j DROP", prefix),
		fmt.Sprintf("-A OURS -m conntrack --ctstate DNAT --ctproto 17 --ctorigdst %s --ctorigdstport 80 -j RETURN", frontend.Addr),
		"-A OURS -m conntrack --ctstate DNAT --ctproto 6 --ctorigdstport 30000 -j ACCEPT",
		"-A OURS -j MARK --set-xmark 0x4000/0x4000",
		"-A OURS -p tcp -m connmark --mark 0x9c000000/0xff000000 -j REJECT --reject-with tcp-reset",
	}
}

func TestEveryReleaseSavesAndRestoresOurRules(t *testing.T) {
	eachSite(t, func(s site) {
		chain, want := s.everything()
		if !s.ensure(chain) || s.ensure(chain) {
			s.Error("want a change, and then none")
		}
		for _, release := range []string{"-debian13", "-debian12", "-debian11"} {
			save, restore := s.id.Program()+"-save"+release, s.id.Program()+"-restore"+release
			s.want(save, s.listing(save), want)
			// The oldest must see it all again, whichever release wrote the table last.
			s.node.Feed(s.node.Run(lab.Tool(s, save)), lab.Tool(s, restore))
			s.ensure(chain)
			s.want("after "+restore, s.listing(s.id.Program()+"-save-debian11"), want)
		}
		if s.ensure(chain) {
			s.Error("what iptables 1.8.7 restored was not recognised")
		}
	})
}

func TestRulesAreJudgedByContent(t *testing.T) {
	eachSite(t, func(s site) {
		chain, want := s.everything()
		s.ensure(chain)
		for _, tampering := range []string{
			"-R OURS 2 -m comment --comment marked -j ACCEPT",
			"-R OURS 2 -m comment --comment marked -m mark ! --mark 0x4000/0x4000 -j ACCEPT",
			"-R OURS 1 -i lo -m conntrack --ctstate INVALID -j DROP",
			"-R OURS 1 -p udp -m conntrack --ctstate INVALID -j DROP",
			"-R OURS 1 -m conntrack --ctstate INVALID --ctdir REPLY -j DROP",
			"-R OURS 1 -m conntrack --ctstate NEW -m conntrack --ctstate INVALID -j DROP",
			"-R OURS 3 -p tcp --dport 31000:32000 -j ACCEPT",
			"-R OURS 7 -j MARK --set-mark 0x4000",
			"-D OURS 1\n-A OURS -m conntrack --ctstate INVALID -j DROP",
			"-I OURS 4 -j ACCEPT",
			"-F",
		} {
			s.restore(tampering)
			s.ensure(chain)
			s.want("after "+tampering, s.saved(), want)
		}
	})
}

// packetsIn returns the packet counts of a chain's rules in a listing. They need not be the ones that
// were restored: ip6tables-nft 1.8.9 restores every counter as zero.
func packetsIn(listing []string, chain string) (counts []uint64) {
	for _, line := range listing {
		var packets, size uint64
		if _, err := fmt.Sscanf(line, "[%d:%d] -A "+chain+" ", &packets, &size); err == nil {
			counts = append(counts, packets)
		}
	}
	return counts
}

func TestOthersRulesAndCountersStay(t *testing.T) {
	eachSite(t, func(s site) {
		s.restore(`:FORWARD DROP [9:900]
:AAA - [0:0]
:EMPTY - [0:0]
:ZZZ - [0:0]
[1:100] -A INPUT -i eth9 -j ZZZ
[2:200] -A FORWARD -p udp -m multiport --dports 1,2 -g AAA
[3:300] -A AAA -m limit --limit 1/sec
[4:400] -A AAA -m recent --set --name seen -j EMPTY
[5:500] -A ZZZ -p tcp -j REJECT --reject-with tcp-reset
[6:600] -A ZZZ -j AAA`)
		before := s.saved("--counters")
		chain, _ := s.everything()
		s.ensure(chain)
		s.want("beside ours", slices.DeleteFunc(s.saved("--counters"), regexp.MustCompile("OURS").MatchString), before)
		s.edit(chain.Chains(), chain.Remove)
		s.want("after ours went", s.saved("--counters"), before)
		if got := s.node.Run(s.id.Program() + "-save"); !strings.Contains(got, ":FORWARD DROP [9:900]") || strings.Contains(got, "OURS") {
			s.Errorf("the table is\n%s", got)
		}

		lab.Must(s, s.do(func(c *Conn) error {
			table, readErr := c.Read(s.id, Forward, "ZZZ", "MISSING")
			want := Table{Exists: true, Chains: map[string]Chain{
				Forward: {
					DropPolicy: true, Packets: packetsIn(before, Forward),
					Rules: []Rule{{Match: Match{Unknown: true}, Target: Goto, Chain: "AAA"}},
				},
				"ZZZ": {References: 1, Packets: packetsIn(before, "ZZZ"), Rules: []Rule{{Target: Reset}, {Target: Jump, Chain: "AAA"}}},
			}}
			s.want("the table", []string{fmt.Sprint(table)}, []string{fmt.Sprint(want)})
			uses, listErr := c.Uses(s.id)
			if uses["AAA"] != 4 || uses["EMPTY"] != 1 {
				s.Errorf("uses are %v", uses)
			}
			return errors.Join(readErr, listErr)
		}))
	})
}

func TestSharedChainIsOnlyEmptied(t *testing.T) {
	eachSite(t, func(s site) {
		chain, _ := s.everything()
		s.ensure(chain)
		s.restore(":THEIRS - [0:0]\n-A THEIRS -j OURS")
		s.edit(chain.Chains(), chain.Remove)
		s.want("the rules", s.saved(), []string{"-A THEIRS -j OURS"})
	})
}

func TestLongChain(t *testing.T) {
	eachSite(t, func(s site) {
		for _, step := range []uint16{3, 2} {
			chain := OwnedChain{Name: "OURS"}
			var want []string
			for port := step; port < 2000; port += step {
				chain.Rules = append(chain.Rules, Rule{Match: Match{TCPPort: port}, Target: Accept})
				want = append(want, fmt.Sprintf("-A OURS -p tcp -m tcp --dport %d -j ACCEPT", port))
			}
			s.ensure(chain)
			s.want("the rules", s.saved(), want)
		}
	})
}

// The table is replaced between the reading and the writing, so that the rule to
// be deleted has given its handle, or its place, to somebody else's.
func TestEditIsPlannedAgainAfterARestore(t *testing.T) {
	eachSite(t, func(s site) {
		replace := func(rule string) {
			s.node.Feed("*filter\n-A INPUT "+rule+"\nCOMMIT\n", s.id.Program()+"-restore")
		}
		replace("-j DROP")
		first := true
		s.edit([]string{Input}, func(t Table) []Change {
			if first {
				first = false
				replace("-j ACCEPT")
			}
			if t.Chains[Input].Rules[0].Target == Drop {
				return []Change{DeleteRule(Input, 0)}
			}
			return nil
		})
		s.want("the rules", s.saved(), []string{"-A INPUT -j ACCEPT"})
	})
}

// kube-proxy writes its chains without making the table anew. It may do so between our reading and our writing.
func TestEditIsPlannedAgainAfterAnotherProgramsEdit(t *testing.T) {
	const shared = "SHARED"
	ours := Rule{Target: Return}
	putFirst := func(t Table) []Change {
		if !t.Has(shared) {
			return []Change{AddChain(shared), InsertRule(shared, 0, ours)}
		}
		return []Change{InsertRule(shared, 0, ours)}
	}
	deleteIfUnused := func(t Table) []Change {
		if t.Chains[shared].References > 0 {
			return nil
		}
		return []Change{FlushChain(shared), DeleteChain(shared)}
	}
	for name, c := range map[string]struct {
		plan      Plan
		meanwhile string
		want      []string
	}{
		"the rules are written anew": {putFirst, ":SHARED -\n-A SHARED -j ACCEPT", []string{"-A SHARED -j RETURN", "-A SHARED -j ACCEPT"}},
		"the chain is deleted":       {putFirst, ":SHARED -\n-X SHARED", []string{"-A SHARED -j RETURN"}},
		"the chain comes into use":   {deleteIfUnused, "-A INPUT -j SHARED", []string{"-A INPUT -j SHARED", "-A SHARED -j DROP"}},
	} {
		t.Run(name, func(t *testing.T) {
			eachSite(t, func(s site) {
				s.restore(":SHARED -\n-A SHARED -j DROP")
				interfere := sync.OnceFunc(func() { s.restore(c.meanwhile) })
				s.edit([]string{shared}, func(t Table) []Change {
					interfere()
					return c.plan(t)
				})
				s.want("the rules", s.saved(), c.want)
			})
		})
	}
}

func TestReadingCreatesNothing(t *testing.T) {
	eachSite(t, func(s site) {
		chain, _ := s.everything()
		s.edit(chain.Chains(), chain.Remove)
		lab.Must(s, s.do(func(c *Conn) error {
			uses, err := c.Uses(s.id)
			if len(uses) > 0 || LegacyLoaded() {
				s.Errorf("chains are %v, and LegacyLoaded is %v", uses, LegacyLoaded())
			}
			return err
		}))
		if got := s.node.Run("nft", "list", "tables"); got != "" {
			s.Errorf("nftables has %s", got)
		}
	})
}

func TestLegacyEditWaitsForTheLock(t *testing.T) {
	s := site{t, lab.New(t).AddNode("node"), ID{Legacy, model.IPv4, Filter}}
	chain, want := s.everything()
	lock, err := os.Create("/run/xtables.lock")
	lab.Must(t, err)
	lab.Must(t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	err = s.do(func(c *Conn) error {
		_, err := c.Edit(ctx, s.id, chain.Chains(), chain.Ensure)
		return err
	})
	if !errors.Is(err, context.DeadlineExceeded) || len(s.saved()) > 0 {
		t.Errorf("while another program had the lock, got %v and rules %q", err, s.saved())
	}
	lab.Must(t, lock.Close())
	s.ensure(chain)
	s.want("the rules", s.saved(), want)
}
