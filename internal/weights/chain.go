package weights

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/zeebo/xxh3"
)

// maxAhead is how many of the nodes ahead in the chain are tried for a piece before its publisher.
const maxAhead = 8

// follower is a node in a version's chain, with the version that it has already, and a hash of which pieces it needs.
type follower struct {
	node        string
	base, needs uint64
}

// follow puts a node at the end of the chain, unless it has a place, and returns those ahead of it, nearest first.
// They need the same pieces, or it would wait while they fetch others. If it can be sent differences, they can make them too. It needs s.mu.
func (s *Store) follow(r *replica, f follower) (ahead []string) {
	if s.replicas[f.base] == nil {
		f.base = 0
	}
	place := slices.IndexFunc(r.followers, func(other follower) bool { return other.node == f.node })
	if place < 0 {
		place, r.followers = len(r.followers), append(r.followers, f)
	}
	r.followers[place] = f
	for _, other := range slices.Backward(r.followers[:place]) {
		if len(ahead) < maxAhead && f.needs == other.needs && (f.base == 0 || f.base == other.base) {
			ahead = append(ahead, other.node)
		}
	}
	return ahead
}

// joinChain asks the origin for a place, or if that has lost the version, the first node that is not still fetching it.
func (p *pull) joinChain(ctx context.Context, holders []holding) []string {
	i := slices.IndexFunc(holders, func(h holding) bool { return h.Node == h.Origin })
	if i < 0 {
		if i = slices.IndexFunc(holders, func(h holding) bool { return !h.Fetching }); i < 0 {
			return nil
		}
	}
	q := followQuestion{Version: p.replica.ID, Base: p.baseID(), Needs: p.needs()}
	ahead, _ := followTopic.Ask(ctx, p.store.exchange, holders[i].Node, q) // without a place it asks the holders
	return ahead
}

// needs is the hash of the numbers of the pieces that must cross the network.
func (p *pull) needs() uint64 {
	var numbers []byte
	for _, piece := range p.pieces {
		if !p.unchanged(piece, p.baseOf(piece)) {
			numbers = binary.LittleEndian.AppendUint32(numbers, uint32(piece))
		}
	}
	return xxh3.Hash(numbers)
}
