package plan

// The limits on one Service, in each IP family. Past one, the Service gets the
// problem OverLimit, and is served in part. Which part depends on that Service's
// objects alone, so all nodes agree, and no Service can take another's room.
const (
	// MaxAddresses bounds externalIPs and load balancer addresses together, and
	// MaxFrontends bounds addresses times ports. The first addresses are served.
	MaxAddresses = 1_000
	MaxFrontends = 50_000
	// MaxPool bounds the endpoints of a pool, and MaxBackends bounds frontends
	// times endpoints. The endpoints with the lowest addresses are used.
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

func (b *builder) maxSlots(addresses int) uint16 {
	frontends := 0
	for _, port := range b.Service.Ports {
		frontends += addresses
		if port.NodePort != 0 {
			frontends++
		}
	}
	return uint16(max(min(MaxPool, MaxBackends/max(frontends, 1)), 1))
}

func (b *builder) maxRanges(loadBalancerAddresses int) int {
	return MaxRanges / (loadBalancerAddresses * max(len(b.Service.Ports), 1))
}
