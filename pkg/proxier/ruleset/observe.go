package ruleset

import (
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Packets note in these sets, by endpoint address, how connections are going.
// The daemon reads them only when it has a reason to.
var (
	// Attempted and Answered tell, by the time that their elements have left, whether
	// an endpoint has replied since its last first SYN.
	Attempted = endpointSet("attempted", "endpoints that were just sent a first SYN", 1<<20)
	Answered  = endpointSet("answered", "endpoints that have just replied to a new connection", 1<<20)
	// Retried takes over from Attempted for a client that goes on waiting.
	Retried = endpointSet("retried", "endpoints that were sent a SYN or a DNS query again", 1<<20)
	// Contacted holds, for [ContactedTimeout], the endpoints of new UDP and SCTP flows.
	Contacted = endpointSet("contacted", "endpoints that were lately given a UDP or SCTP flow", 1<<20)
	reported  = endpointSet("reported", "retried endpoints that the daemon has just been told of", 4096)
)

const (
	// RetryLogGroup is the NFLOG group that gets a retried packet, at most once a
	// second for each endpoint.
	RetryLogGroup = 28273
	// RetrySnapLen covers the IP header and the ports.
	RetrySnapLen = 64
	// AttemptedTimeout is more than the 3 s within which any client repeats a first SYN.
	AttemptedTimeout = 4 * time.Second
	// AnsweredTimeout is more than the longest check of a suspected node.
	AnsweredTimeout = 10 * time.Second
	// ContactedTimeout is how long an endpoint stays in [Contacted] after its last new flow.
	ContactedTimeout = 10 * time.Minute

	// retriedTimeout is the time after which conntrack forgets an unanswered SYN.
	retriedTimeout = 2 * time.Minute

	dnsPort = 53
)

func endpointSet(name, comment string, size uint32) *rule.Set {
	return &rule.Set{Name: name, Comment: comment, Key: addrKey, Size: size, Dynamic: true}
}

// observe sees translated connections until their handshake is over.
func (l *layout) observe() {
	note := func(set *rule.Set, addr rule.Field, timeout time.Duration) rule.Write {
		return rule.Write{Op: rule.Update, Set: set, Key: rule.Key{addr}, Timeout: timeout}
	}
	tcp, udp := rule.IsProtocol{Protocol: model.TCP}, rule.IsProtocol{Protocol: model.UDP}
	again := rule.Rule{rule.Conn{Flag: rule.Confirmed}, rule.Conn{Flag: rule.SeenReply, Not: true}}
	retried := rule.Goto{Chain: "retried"}
	l.chain("observe",
		rule.Rule{firstPacket, tcp, note(Attempted, daddr, AttemptedTimeout), rule.Return{}},
		rule.Rule{firstPacket, note(Contacted, daddr, ContactedTimeout), rule.Return{}},
		rule.Rule{rule.IsReply{}, note(Answered, saddr, AnsweredTimeout), rule.Return{}},
		slices.Concat(again, rule.Rule{tcp, retried}),
		when(l.ReportRetries, slices.Concat(again, rule.Rule{udp, rule.IsOriginalPort{Port: dnsPort}, retried})...))
	l.chain("retried",
		rule.Rule{note(Retried, daddr, retriedTimeout)},
		when(l.ReportRetries,
			rule.In{Key: rule.Key{daddr}, Set: reported, Not: true}, note(reported, daddr, time.Second),
			rule.Log{Group: RetryLogGroup, SnapLen: RetrySnapLen}))
}
