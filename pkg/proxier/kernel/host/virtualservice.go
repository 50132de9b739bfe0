package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// From linux/ip_vs.h.
const (
	ipvsVersion       = 1
	ipvsDeleteService = 3
	ipvsGetService    = 4

	ipvsAttrService = 1

	serviceAttrFamily   = 1
	serviceAttrProtocol = 2
	serviceAttrAddress  = 3
	serviceAttrPort     = 4
)

// virtualService is an IPVS service. One that matches on a packet mark has no
// address, and is never kube-proxy's.
type virtualService struct {
	model.Frontend
	description []byte // as the kernel gave it, and takes it back
}

// ipvsConn speaks IPVS's generic netlink protocol.
type ipvsConn struct {
	*mdnetlink.Conn
	family uint16
}

func dialIPVS() (ipvsConn, error) {
	family, err := netlink.GenlFamilyGet("IPVS")
	if err != nil {
		return ipvsConn{}, fmt.Errorf("reach IPVS: %w", err)
	}
	conn, err := mdnetlink.Dial(unix.NETLINK_GENERIC, nil)
	if err != nil {
		return ipvsConn{}, fmt.Errorf("reach IPVS: %w", err)
	}
	return ipvsConn{conn, family.ID}, nil
}

func (c ipvsConn) request(command uint8, flags mdnetlink.HeaderFlags, attrs []byte) ([]mdnetlink.Message, error) {
	return c.Execute(mdnetlink.Message{
		Header: mdnetlink.Header{Type: mdnetlink.HeaderType(c.family), Flags: mdnetlink.Request | flags},
		Data:   append([]byte{command, ipvsVersion, 0, 0}, attrs...),
	})
}

func listVirtualServices() (services []virtualService, err error) {
	// A request would load the module.
	if _, err := os.Stat("/proc/thread-self/net/ip_vs"); err != nil {
		return nil, nil
	}
	conn, err := dialIPVS()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	replies, err := conn.request(ipvsGetService, mdnetlink.Dump, nil)
	if err != nil {
		return nil, fmt.Errorf("list IPVS services: %w", err)
	}
	for _, reply := range replies {
		s, err := decodeVirtualService(reply.Data)
		if err != nil {
			return nil, fmt.Errorf("decode an IPVS service: %w", err)
		}
		if s.Addr.IsValid() {
			services = append(services, s)
		}
	}
	return services, nil
}

func decodeVirtualService(message []byte) (s virtualService, err error) {
	if err := decodeNested(message, ipvsAttrService, s.decode); err != nil {
		return virtualService{}, err
	}
	s.description = message[subsystemHeaderSize:]
	return s, nil
}

func (s *virtualService) decode(d *mdnetlink.AttributeDecoder) error {
	var (
		family  uint16
		address []byte // 16 bytes in either family
	)
	for d.Next() {
		switch d.Type() {
		case serviceAttrFamily:
			family = d.Uint16()
		case serviceAttrProtocol:
			s.Protocol = model.Protocol(d.Uint16())
		case serviceAttrAddress:
			address = d.Bytes()
		case serviceAttrPort: // the only one in network order
			s.Port = binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, d.Uint16()))
		}
	}
	if family == unix.AF_INET {
		address = address[:min(len(address), 4)]
	}
	s.Addr, _ = netip.AddrFromSlice(address)
	return nil
}

func deleteVirtualServices(services []virtualService) error {
	if len(services) == 0 {
		return nil
	}
	conn, err := dialIPVS()
	if err != nil {
		return err
	}
	defer conn.Close()
	for _, s := range services {
		_, err := conn.request(ipvsDeleteService, mdnetlink.Acknowledge, s.description)
		if err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("delete IPVS service %s: %w", s.Frontend, err)
		}
	}
	return nil
}
