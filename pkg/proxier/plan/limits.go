package plan

// The limits on one Service, in each IP family. Past one, the Service gets the
// problem OverLimit, and is served in part. Which part depends on that Service's
// objects alone, so all nodes agree, and no Service can take another's room.
const (
	// MaxAddresses bounds externalIPs and load balancer addresses together, and
	// MaxFrontends bounds addresses times ports. The first addresses are served.
	MaxAddresses = 1_000
	MaxFrontends = 50_000
	// MaxPool bounds the endpoints of a pool, and MaxBackends bounds ports times endpoints or, with
	// affinity or hashing, frontends times endpoints. The endpoints with the lowest addresses are used.
	MaxPool     = 1<<16 - 1
	MaxBackends = 1_000_000
	// MaxRanges bounds load balancer frontends times source ranges. The first
	// ranges are admitted.
	MaxRanges = 500_000
)

// maxAddresses returns how many addresses the Service may have in one family, the ClusterIP included.
func (b *builder) maxAddresses() int {
	return max(min(1+MaxAddresses, MaxFrontends/max(len(b.Service.Ports), 1)), 1)
}

// maxSlots returns how many endpoints each pool may have. It divides MaxBackends by the number of copies of the
// endpoints that the kernel may need. That is one for each port, or with affinity one for each frontend, which has
// its own tokens.
//
// A hashed Service is counted by frontend too, although its frontends share tables. The size of a coarse hash table
// follows from this limit, so the result must not change. Otherwise nodes would send a
// client to different pods during an upgrade.
func (b *builder) maxSlots(addresses int) uint16 {
	copies := len(b.Service.Ports)
	if b.Service.Affinity > 0 || b.plan.Hashed {
		copies *= addresses
		for _, port := range b.Service.Ports {
			if port.NodePort != 0 {
				copies++
			}
		}
	}
	return uint16(max(min(MaxPool, MaxBackends/max(copies, 1)), 1))
}

func (b *builder) maxRanges(loadBalancerAddresses int) int {
	return MaxRanges / (loadBalancerAddresses * max(len(b.Service.Ports), 1))
}
