package conntrack

import (
	"bytes"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// kernelMessages returns what the kernel says about a flow of each scope.
func kernelMessages(t testing.TB) (messages [][]byte) {
	for _, family := range model.Families {
		for _, protocol := range model.Protocols {
			k := newKernel(t, scope{family, protocol})
			k.nft(k.dnat(client(0), podA) + k.rule("zones", client(0), "ct zone set 7"))
			k.begin(client(0), clusterIP)
			dumped, err := k.table().dumpRequest().Execute(unix.NETLINK_NETFILTER, 0)
			if err != nil || len(dumped) != 1 {
				t.Fatalf("%s %s: %d messages, %v", family, protocol, len(dumped), err)
			}
			messages = append(messages, dumped[0])
		}
	}
	return messages
}

func TestDecodingAllocatesNothing(t *testing.T) {
	for _, msg := range kernelMessages(t) {
		var err error
		if allocations := testing.AllocsPerRun(10, func() { _, err = decodeFlow(msg) }); err != nil || allocations != 0 {
			t.Errorf("%x: %v allocations, %v", msg, allocations, err)
		}
	}
}

// Whatever is accepted must name one flow, since a deletion that names none
// flushes the table.
func FuzzDecodeFlow(f *testing.F) {
	for _, msg := range kernelMessages(f) {
		for length := len(msg); length >= 0; length -= 7 {
			f.Add(msg[:length])
		}
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		input := bytes.Clone(msg)
		got, err := decodeFlow(msg)
		if !bytes.Equal(msg, input) {
			t.Fatal("the message was modified")
		}
		if err != nil {
			return
		}
		named, ok := decodeTuple(got.tuple)
		if !ok || named.destination != got.destination || !got.target.IsValid() || !bytes.Contains(msg[nl.SizeofNfgenmsg:], got.tuple) {
			t.Errorf("accepted as %+v", got)
		}
	})
}
