package host

import (
	"errors"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// subsystemHeaderSize is what precedes the attributes, in netfilter's messages
// and in generic netlink's.
const subsystemHeaderSize = 4

// askNetfilter sends a request that has no arguments, and discards the answer.
// The kernel loads the subsystem's module if it has to.
func askNetfilter(subsystem, request int) error {
	r := nl.NewNetlinkRequest(subsystem<<8|request, unix.NLM_F_ACK)
	r.AddData(&nl.Nfgenmsg{})
	_, err := r.Execute(unix.NETLINK_NETFILTER, 0)
	return err
}

// decodeNested calls decode for the contents of a message's attributes of one type.
func decodeNested(message []byte, attribute uint16, decode func(*mdnetlink.AttributeDecoder) error) error {
	if len(message) < subsystemHeaderSize {
		return errors.New("short message")
	}
	d, err := mdnetlink.NewAttributeDecoder(message[subsystemHeaderSize:])
	if err != nil {
		return err
	}
	for d.Next() {
		if d.Type() == attribute {
			d.Nested(decode)
		}
	}
	return d.Err()
}
