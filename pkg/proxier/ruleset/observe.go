package ruleset

import (
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Packets fill these sets. When an endpoint leaves, the conntrack worker looks it up here. If it is in none, and
// the worker's last scan saw no flow to it, no conntrack entry is stuck on it. That saves a scan of the whole table.
var (
	// Attempted holds the endpoints of new TCP connections.
	Attempted = endpointSet("attempted", "endpoints that were just sent a first SYN", 1<<20)
	// Retried holds the endpoints to which a TCP client has retransmitted an unanswered packet, for longer than
	// Attempted does. It has nothing to do with package retry.
	Retried = endpointSet("retried", "endpoints that were sent a SYN again", 1<<20)
	// Contacted holds, for [ContactedTimeout], the endpoints of new UDP and SCTP flows.
	Contacted = endpointSet("contacted", "endpoints that were lately given a UDP or SCTP flow", 1<<20)
)

// Packets fill these sets too. Package deadnodes describes their use, and package gone also reads Answered.
var (
	// Sampled holds a few TCP connections and DNS queries that have had no reply yet. A moment later the daemon
	// looks up their conntrack entries to see whether a reply came. So while all is well, no rule has to look at replies.
	Sampled = &rule.Set{
		Name: "sampled", Comment: "frontend and client of a few new connections", Size: 4096, Dynamic: true,
		Key: append(slices.Clip(frontendKey), rule.TargetAddrColumn, rule.TargetPortColumn),
	}
	// reported holds the endpoints that are not to be sampled again yet.
	reported = endpointSet("reported", "endpoints that have just had a connection sampled", 4096)
	// Answered holds the endpoints that have replied to a client. It is filled only while a worker asks for the sign [Reply].
	Answered = endpointSet("answered", "endpoints that have just replied, while a node is in doubt", 1<<20)
	// Asked is filled at the same times. It shows which endpoints of a dead node have a UDP session waiting.
	Asked = endpointSet("asked", "endpoints that were just sent a datagram, while a node is in doubt", 1<<20)
)

const (
	// SampleLogGroup is the NFLOG group that wakes the daemon to read [Sampled], so that an idle daemon need not poll.
	// Each rule logs only two samples a second, so the daemon must go on reading until the set is empty.
	SampleLogGroup = 28273
	// SampledTimeout is more than the time between two logged packets. So when a sample is not logged, an
	// earlier one is still in the set, and the daemon is still reading.
	SampledTimeout = time.Second
	// AnsweredTimeout is more than the longest check of a suspected node, so the end of a check sees a reply from its start.
	AnsweredTimeout = 10 * time.Second
	// ContactedTimeout is how long an endpoint stays in [Contacted] after its last new flow.
	ContactedTimeout = 10 * time.Minute
	// DNSPort marks the only UDP flows that are known to expect an answer, and to lose nothing by moving to another pod.
	// Others may be one-way, such as logs or metrics, so their lack of a reply says nothing.
	DNSPort = 53

	// askedTimeout is more than the time between two of the daemon's looks at [Asked].
	askedTimeout = time.Second
	// attemptedTimeout is more than the 3 s within which any client repeats a first SYN.
	attemptedTimeout = 4 * time.Second
	// retriedTimeout is the time after which conntrack forgets an unanswered SYN.
	retriedTimeout = 2 * time.Minute
	// reportedTimeout is the least time between two samples of one endpoint, so that a busy one cannot use up sampleLimit.
	reportedTimeout = 200 * time.Millisecond
)

var sampleLimit = rule.Limit{PerSecond: 100, Burst: 50}

func endpointSet(name, comment string, size uint32) *rule.Set {
	return &rule.Set{Name: name, Comment: comment, Key: addrKey, Size: size, Dynamic: true}
}

func note(set *rule.Set, key rule.Key, timeout time.Duration) rule.Write {
	return rule.Write{Op: rule.Update, Set: set, Key: key, Timeout: timeout}
}

// observe adds the chains that note endpoints and sample connections. Packets of translated connections reach
// them after DNAT, so their destination is the endpoint. The rules act only while a connection has had no reply.
func (l *layout) observe() {
	endpoint := rule.Key{daddr}
	tcp, udp := rule.IsProtocol{Protocol: model.TCP}, rule.IsProtocol{Protocol: model.UDP}
	unanswered := rule.Conn{Flag: rule.SeenReply, Not: true}
	l.chain("observe",
		rule.Rule{firstPacket, tcp, note(Attempted, endpoint, attemptedTimeout), rule.Goto{Chain: "sample"}},
		rule.Rule{firstPacket, note(Contacted, endpoint, ContactedTimeout)},
		// A packet on lo has just passed the output hook, and would look like a retransmission even if it is the first.
		rule.Rule{rule.FromInterface{Name: "lo"}, rule.Return{}},
		rule.Rule{unanswered, tcp, note(Retried, endpoint, retriedTimeout), rule.Goto{Chain: "sample-retry"}},
		l.sample(unanswered, udp, rule.IsOriginalPort{Port: DNSPort}))
	// Each rule has its own limit, so healthy connections cannot crowd out a repeated SYN.
	l.chain("sample", l.sample(tcp))
	l.chain("sample-retry", l.sample(tcp), rule.Rule{rule.IsSYN{}, rule.Goto{Chain: "syn-again"}})
	l.countUnanswered()
	l.noteRedials()
}

// sample returns a rule that adds the packet's connection to [Sampled], and now and then wakes the daemon.
// The matches must name a protocol, or nft could not list the rule's ports.
func (l *layout) sample(matches ...rule.Statement) rule.Rule {
	connection := rule.Key{
		{Source: rule.OriginalDestAddr}, {Source: rule.Protocol}, {Source: rule.OriginalDestPort}, saddr, {Source: rule.SourcePort},
	}
	return when(l.Sample, append(matches,
		rule.In{Key: rule.Key{daddr}, Set: reported, Not: true}, sampleLimit,
		note(reported, rule.Key{daddr}, reportedTimeout), note(Sampled, connection, SampledTimeout),
		rule.Limit{PerSecond: 2, Burst: 1}, rule.Log{Group: SampleLogGroup, SnapLen: 1})...)
}

// hearReplies returns the rule that fills [Answered]. It must see established connections too, since any reply proves
// its node alive. Every packet pays for that, so the rule exists only while a node or a pod is in doubt.
func (l *layout) hearReplies() rule.Rule {
	return when(l.Hears[Reply], rule.IsReply{}, translated, note(Answered, rule.Key{saddr}, AnsweredTimeout))
}

// hearRequests returns the rule that fills [Asked] from the datagrams of clients. It comes and goes with [layout.hearReplies].
func (l *layout) hearRequests() rule.Rule {
	udp := rule.IsProtocol{Protocol: model.UDP}
	return when(l.Hears[Reply] && l.Sample, udp, rule.IsRequest{}, translated, note(Asked, rule.Key{daddr}, askedTimeout))
}
