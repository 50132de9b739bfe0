package ruleset

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Format1MapPrefix starts the name of each affinity map of stored format 1. The rest of the name is [stickyPool.name]
// and the target port, as in clients.default.web.80.tcp.cluster.8080. Such a map leads from a client's address to an
// endpoint's.
const Format1MapPrefix = "clients."

// RecordOfFormat1 converts a record of such a map.
func RecordOfFormat1(mapName string, client, endpoint netip.Addr, left time.Duration) (rule.Record, bool) {
	name := strings.TrimPrefix(mapName, Format1MapPrefix)
	dot := strings.LastIndexByte(name, '.')
	port, err := strconv.ParseUint(name[dot+1:], 10, 16)
	if dot < 0 || err != nil || !client.IsValid() || !endpoint.IsValid() {
		return rule.Record{}, false
	}
	return newRecord(idOf(name[:dot]), client, netip.AddrPortFrom(endpoint, uint16(port)), left), true
}

func newRecord(id uint32, client netip.Addr, endpoint netip.AddrPort, left time.Duration) rule.Record {
	e := recordKeys(id, client)[0]
	e.Token, e.Timeout, e.Left = plan.Token(endpoint), maxTimeout, min(left, maxTimeout)
	return rule.Record{Object: e, Family: model.FamilyOf(client)}
}

// StickyClients returns the clients that another proxy sent to an endpoint of a
// Service port, each with the time since it last connected.
type StickyClients func(
	service model.Name, portName string, protocol model.Protocol, endpoint netip.AddrPort,
) map[netip.Addr]time.Duration

// Inherit converts another proxy's affinity records, for the Services of a step.
func (step *Step) Inherit(stickyClients StickyClients) (records []rule.Record) {
	for _, c := range step.Changes {
		if c.New == nil || c.New.Plan.Service.Affinity == 0 {
			continue
		}
		for i := range c.New.Frontends {
			// All frontends of a port have the same ids, so its ClusterIP stands for the others.
			r := &c.New.Frontends[i]
			if r.Kind != plan.ClusterIP {
				continue
			}
			for _, pool := range [...]plan.Pool{plan.ClusterPool, plan.LocalPool} {
				records = append(records, inheritPool(c.New.Plan.Service, r.Port, pool, r.stickyID(pool), stickyClients)...)
			}
		}
	}
	return records
}

// inheritPool converts the records of one pool. kube-proxy keeps a list of clients for each endpoint, so a client can
// be in several. It gets the endpoint that it used last.
func inheritPool(svc *model.Service, port *plan.Port, pool plan.Pool, id uint32, stickyClients StickyClients) []rule.Record {
	latest := map[netip.Addr]rule.Record{}
	for _, b := range port.Backends(pool) {
		for client, idle := range stickyClients(svc.Name, port.Name, port.Protocol, b.Target()) {
			if left := svc.Affinity - idle; left > latest[client].Object.Left {
				latest[client] = newRecord(id, client, b.Target(), left)
			}
		}
	}
	return slices.Collect(maps.Values(latest))
}
