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

// maxAddresses counts the ClusterIP too.
func (b *builder) maxAddresses() int {
	return max(min(1+MaxAddresses, MaxFrontends/max(len(b.Service.Ports), 1)), 1)
}

// maxSlots shares MaxBackends out among the copies that the kernel may need of the endpoints. A port's
// frontends share a pool, but with affinity each has its own tokens. The size of a hash table follows from
// this limit too, so that has to stay what it is in older versions, or nodes would disagree during an upgrade.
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
