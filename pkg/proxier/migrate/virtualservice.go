package migrate

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// From linux/ip_vs.h.
const (
	ipvsVersion = 1

	ipvsDeleteService, ipvsGetService = 3, 4
	ipvsSetServer, ipvsGetServer      = 6, 8

	ipvsAttrService, ipvsAttrServer = 1, 2

	serviceAttrFamily, serviceAttrProtocol, serviceAttrAddress, serviceAttrPort = 1, 2, 3, 4
	serverAttrWeight, serverAttrActive, serverAttrInactive                      = 4, 7, 8
)

// ipvsProtocol is the number of IPVS's generic netlink family.
type ipvsProtocol uint16

func (p ipvsProtocol) request(command uint8, flags int, attributes []byte) (list []netfilter.Attributes, err error) {
	header := []byte{command, ipvsVersion, 0, 0}
	request := nl.NewNetlinkRequest(int(p), flags)
	request.AddRawData(slices.Concat(header, attributes))
	replies, err := request.Execute(unix.NETLINK_GENERIC, 0)
	for _, reply := range replies {
		list = append(list, reply[min(len(header), len(reply)):])
	}
	return list, err
}

// virtualService is an IPVS service that matches on an address, as all of kube-proxy's do.
type virtualService struct {
	model.Frontend
	ipvs        ipvsProtocol
	description netfilter.Attributes // as the kernel gave it, and takes it back
}

func listVirtualServices() (services []virtualService, err error) {
	if _, err := os.Stat("/proc/thread-self/net/ip_vs"); err != nil { // a request would load the module
		return nil, nil
	}
	family, err := netlink.GenlFamilyGet("IPVS")
	if err != nil {
		return nil, fmt.Errorf("reach IPVS: %w", err)
	}
	ipvs := ipvsProtocol(family.ID)
	replies, err := ipvs.request(ipvsGetService, unix.NLM_F_DUMP, nil)
	if err != nil {
		return nil, fmt.Errorf("list IPVS services: %w", err)
	}
	for _, reply := range replies {
		service := reply.Get(ipvsAttrService)
		address := service.Get(serviceAttrAddress) // 16 bytes in either family
		if native(service.Get(serviceAttrFamily)) == unix.AF_INET {
			address = address[:min(len(address), 4)]
		}
		frontend := model.Frontend{
			Addr:     address.Addr(),
			Port:     uint16(service.Get(serviceAttrPort).Number()),
			Protocol: model.Protocol(native(service.Get(serviceAttrProtocol))),
		}
		if frontend.Addr.IsValid() {
			services = append(services, virtualService{frontend, ipvs, reply})
		}
	}
	return services, nil
}

// quiesce counts the service's connections. If there are any, it sets the weight of each real server to zero, so
// that IPVS gives it no new ones.
func (s virtualService) quiesce() (connections int, err error) {
	servers, err := s.ipvs.request(ipvsGetServer, unix.NLM_F_DUMP, s.description)
	if err != nil {
		return 0, fmt.Errorf("list the servers of IPVS service %s: %w", s.Frontend, err)
	}
	for _, server := range servers {
		// A half-closed connection is inactive, and may still have data to deliver.
		n := native(server.Get(ipvsAttrServer, serverAttrActive)) + native(server.Get(ipvsAttrServer, serverAttrInactive))
		connections += int(n)
	}
	for _, server := range servers {
		weight := server.Get(ipvsAttrServer, serverAttrWeight)
		if connections == 0 || native(weight) == 0 {
			continue
		}
		clear(weight)
		if _, err := s.ipvs.request(ipvsSetServer, unix.NLM_F_ACK, slices.Concat(s.description, server)); err != nil {
			return 0, fmt.Errorf("set a weight of IPVS service %s to zero: %w", s.Frontend, err)
		}
	}
	return connections, nil
}

func (s virtualService) delete() error {
	_, err := s.ipvs.request(ipvsDeleteService, unix.NLM_F_ACK, s.description)
	if err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("delete IPVS service %s: %w", s.Frontend, err)
	}
	return nil
}

// native reads an integer in the host's byte order, which IPVS uses for all but ports.
func native(a netfilter.Attributes) uint32 {
	switch len(a) {
	case 2:
		return uint32(binary.NativeEndian.Uint16(a))
	case 4:
		return binary.NativeEndian.Uint32(a)
	}
	return 0
}
