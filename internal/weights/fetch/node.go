package fetch

import (
	"sync/atomic"

	"p2pd/chunk"
	"p2pd/internal/flow"
)

// Limits are in bytes.
type Limits struct {
	// PieceSize is that of the largest piece.
	PieceSize int64
	// A fetcher asks one source for as much at once as the path needs, within these bounds.
	MinWindow, MaxWindow int64
}

// DefaultLimits can be generous, since pieces land in place and a window costs no memory.
// The smallest window covers a pause of some milliseconds on a fast LAN, and the largest fills 35 Gbit/s at 60 ms twice over.
var DefaultLimits = Limits{PieceSize: chunk.BlockSize, MinWindow: 16 << 20, MaxWindow: 512 << 20}

// weight is what a piece counts for in a window. Its floor bounds the number of tiny pieces that are under way.
func (l Limits) weight(size int) int64 { return max(int64(size), l.MinWindow/512) }

// Store is what fetches need of the node that they run on.
type Store interface {
	// Find returns the replicas that a fetcher names, or nil for one that it cannot have. No lock is held.
	Find(version, base uint64) (replica, baseReplica *Replica)
	// SenderEnded says that a replica, and perhaps a base, is used by one flow less. It must not wait, or call this package.
	SenderEnded(replica *Replica)
	// Unreachable returns an error while no link to a node works. It is called under a replica's lock.
	// The layer's path would not do: that also counts a node whose ranks have yet to return from a restart.
	Unreachable(node string) error
}

// Node is one node's part in fetches, as a fetcher and as a source.
type Node struct {
	name    string
	layer   *flow.Layer
	limits  Limits
	store   Store
	senders atomic.Int64
}

// NewNode returns a node that serves the layer's requests for pieces.
func NewNode(name string, layer *flow.Layer, limits Limits, store Store) *Node {
	n := &Node{name: name, layer: layer, limits: limits, store: store}
	layer.Handle(flow.Weights, n.accept)
	return n
}
