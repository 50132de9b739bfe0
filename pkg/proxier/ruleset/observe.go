package ruleset

import (
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// These sets tell the daemon whether an endpoint that leaves may have stale flows.
var (
	// Attempted holds the endpoints of new TCP connections.
	Attempted = endpointSet("attempted", "endpoints that were just sent a first SYN", 1<<20)
	// Retried takes over from Attempted for a client that goes on waiting.
	Retried = endpointSet("retried", "endpoints that were sent a SYN again", 1<<20)
	// Contacted holds, for [ContactedTimeout], the endpoints of new UDP and SCTP flows.
	Contacted = endpointSet("contacted", "endpoints that were lately given a UDP or SCTP flow", 1<<20)
)

// These sets serve to find dead nodes, and Answered also pods that are gone.
var (
	// Sampled holds a few connections that have just asked for an answer. The daemon
	// asks conntrack whether they got one, so no rule has to look at replies.
	Sampled = &rule.Set{
		Name: "sampled", Comment: "frontend and client of a few new connections", Size: 4096, Dynamic: true,
		Key: append(slices.Clip(frontendKey), rule.TargetAddrColumn, rule.TargetPortColumn),
	}
	reported = endpointSet("reported", "endpoints that have just had a connection sampled", 4096)
	// Answered is filled only while the rules hear the sign [Reply].
	Answered = endpointSet("answered", "endpoints that have just replied, while a node is in doubt", 1<<20)
	// Asked is filled at the same times. It shows which endpoints of a dead node have a UDP session waiting.
	Asked = endpointSet("asked", "endpoints that were just sent a datagram, while a node is in doubt", 1<<20)
)

const (
	// SampleLogGroup is the NFLOG group that tells the daemon to read [Sampled]. The
	// daemon must go on reading until that is empty, as most samples are not logged.
	SampleLogGroup = 28273
	// SampledTimeout is more than the time between two logged packets.
	SampledTimeout = time.Second
	// AnsweredTimeout is more than the longest check of a suspected node.
	AnsweredTimeout = 10 * time.Second
	// ContactedTimeout is how long an endpoint stays in [Contacted] after its last new flow.
	ContactedTimeout = 10 * time.Minute
	// DNSPort marks the only UDP flows that are known to want an answer, and to have no session.
	DNSPort = 53

	// askedTimeout is more than the time between two looks at [Asked].
	askedTimeout = time.Second
	// attemptedTimeout is more than the 3 s within which any client repeats a first SYN.
	attemptedTimeout = 4 * time.Second
	// retriedTimeout is the time after which conntrack forgets an unanswered SYN.
	retriedTimeout = 2 * time.Minute
	// reportedTimeout separates the samples of one endpoint, so a busy one hides no other.
	reportedTimeout = 200 * time.Millisecond
)

var sampleLimit = rule.Limit{PerSecond: 100, Burst: 50}

func endpointSet(name, comment string, size uint32) *rule.Set {
	return &rule.Set{Name: name, Comment: comment, Key: addrKey, Size: size, Dynamic: true}
}

func note(set *rule.Set, key rule.Key, timeout time.Duration) rule.Write {
	return rule.Write{Op: rule.Update, Set: set, Key: key, Timeout: timeout}
}

// observe sees the packets of translated connections that have had no reply. It
// ignores any others.
func (l *layout) observe() {
	endpoint := rule.Key{daddr}
	tcp, udp := rule.IsProtocol{Protocol: model.TCP}, rule.IsProtocol{Protocol: model.UDP}
	unanswered := rule.Conn{Flag: rule.SeenReply, Not: true}
	l.chain("observe",
		rule.Rule{firstPacket, tcp, note(Attempted, endpoint, attemptedTimeout), rule.Goto{Chain: "sample"}},
		rule.Rule{firstPacket, note(Contacted, endpoint, ContactedTimeout)},
		l.noteRepeat(),
		rule.Rule{unanswered, tcp, note(Retried, endpoint, retriedTimeout), rule.Goto{Chain: "sample-retry"}},
		l.sample(unanswered, udp, rule.IsOriginalPort{Port: DNSPort}))
	// Each rule has its own limit, so healthy connections cannot crowd out a repeated SYN.
	l.chain("sample", l.sample(tcp))
	l.chain("sample-retry", l.sample(tcp), rule.Rule{rule.IsSYN{}, rule.Goto{Chain: "syn-again"}})
	l.countUnanswered()
	l.noteRedials()
}

// sample adds a connection to [Sampled]. For nft to list it, the matches must name a protocol.
func (l *layout) sample(matches ...rule.Statement) rule.Rule {
	connection := rule.Key{
		{Source: rule.OriginalDestAddr}, {Source: rule.Protocol}, {Source: rule.OriginalDestPort}, saddr, {Source: rule.SourcePort},
	}
	return when(l.Sample, append(matches,
		rule.In{Key: rule.Key{daddr}, Set: reported, Not: true}, sampleLimit,
		note(reported, rule.Key{daddr}, reportedTimeout), note(Sampled, connection, SampledTimeout),
		rule.Limit{PerSecond: 2, Burst: 1}, rule.Log{Group: SampleLogGroup, SnapLen: 1})...)
}

// hearReplies must see established connections too: one reply proves a node alive.
// Every packet pays for that, so the rule exists only while a node or a pod is in doubt.
func (l *layout) hearReplies() rule.Rule {
	return when(l.Hears[Reply], rule.IsReply{}, translated, note(Answered, rule.Key{saddr}, AnsweredTimeout))
}

// hearRequests is the counterpart of [layout.hearReplies] for datagrams from clients.
func (l *layout) hearRequests() rule.Rule {
	udp := rule.IsProtocol{Protocol: model.UDP}
	return when(l.Hears[Reply] && l.Sample, udp, rule.IsRequest{}, translated, note(Asked, rule.Key{daddr}, askedTimeout))
}
