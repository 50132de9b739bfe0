package model

// Tag is a note that the nftables rules and iptables pass to each other about a new connection.
//
// In iptables and ipvs modes, other programs place their rules before or after kube-proxy's
// chains, and a kube-proxy that comes back rewrites those chains. So our rules act only where,
// and for as long as, those chains say so. The first of them, KUBE-SERVICES, is called the gate.
// A first packet goes:
//
//	nftables, before iptables' nat   Looks the frontend up, and sets TagServe, TagUnserved or TagDrop.
//	iptables, nat KUBE-SERVICES      Turns TagServe into TagPassed. Accepts that and TagDrop, which
//	                                 keeps the packet from the NAT rules that others have appended.
//	nftables, after iptables' nat    Translates, unless a tag other than TagPassed is still set.
//	nftables, before iptables' filter  Takes the tag off. Sets TagReject or TagDrop if there is no endpoint.
//	iptables, KUBE-PROXY-FIREWALL    Rejects or drops by those two.
//	iptables, KUBE-POSTROUTING       Masquerades, with kube-proxy's own rules.
//
// A rule in front of one of these chains wins, as it does under kube-proxy. kube-proxy's first
// sync replaces the gate in the transaction that brings its own rules. From then on our tags
// mean nothing, however nftproxy ended.
//
// The tag is the top byte of the connection mark. The packet mark would not do: routing reads
// it, and each of its bits has a user already. A connection whose top byte another program has
// set gets no tag, and is translated or refused without the gate.
type Tag uint32

// The tags. All have the bits of AnyTag, so that one match finds any of them. The values are arbitrary on purpose:
// other programs tend to choose marks that spell a word in hexadecimal.
const (
	NoTag       Tag = 0
	TagServe    Tag = AnyTag | 1<<24 // it is for an endpoint
	TagPassed   Tag = AnyTag | 2<<24 // and has come through the gate
	TagUnserved Tag = AnyTag | 3<<24 // it has no endpoint, so a later NAT rule may have it
	TagReject   Tag = AnyTag | 4<<24
	TagDrop     Tag = AnyTag | 5<<24

	AnyTag Tag = 0x98000000
)

// The bits of the connection mark that hold a tag, and those that say that they do.
const TagMask, AnyTagMask = 0xff000000, 0xf8000000

// Mask returns the bits of the connection mark that a test for t compares.
func (t Tag) Mask() uint32 {
	if t == AnyTag {
		return AnyTagMask
	}
	return TagMask
}
