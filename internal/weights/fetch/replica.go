package fetch

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"p2pd/internal/flow"
)

// HashSize is that of XXH3-128. Equal hashes are taken for equal pieces, so 64 bits would be few.
const HashSize = 16

// Hash returns a piece's hash.
func Hash(piece []byte) [HashSize]byte { return xxh3.Hash128(piece).Bytes() }

// Replica is the pieces that a node holds of one version.
type Replica struct {
	node    *Node
	owner   *flow.Owner
	version uint64
	hashes  []byte
	pieces  []piece

	// mu guards what follows, and nothing is called under it. It is apart from the owner because the senders of other
	// replicas come and go here too. Nothing is removed from a list in place, so a copy may be read with no lock.
	mu         sync.Mutex
	closed     bool
	senders    []*sender
	dependents []*sender // those of other replicas that have this one as their base
}

// piece is never written again once it is held, so whoever keeps the replica from being freed may read it with no lock.
type piece struct {
	memory []byte
	held   atomic.Bool
	coming bool // a fetch wants it. The owner guards this
}

// NewReplica returns a replica that holds none of the pieces whose hashes it is given, end to end.
func (n *Node) NewReplica(version uint64, hashes []byte) *Replica {
	return &Replica{node: n, owner: n.layer.NewOwner(), version: version, hashes: hashes, pieces: make([]piece, len(hashes)/HashSize)}
}

// Version returns the ID by which other nodes ask for it, or 0 for a nil replica.
func (r *Replica) Version() uint64 {
	if r == nil {
		return 0
	}
	return r.version
}

// Has reports whether a piece is held. It takes a nil replica, and any number.
func (r *Replica) Has(i int) bool {
	return r != nil && i >= 0 && i < len(r.pieces) && r.pieces[i].held.Load()
}

// Memory returns a piece's memory, or nil if it has none. The bytes count only once the piece is held.
func (r *Replica) Memory(i int) []byte { return r.pieces[i].memory }

// SetMemory gives a piece that is not held the memory into which it can be fetched. No fetch may be running.
func (r *Replica) SetMemory(i int, memory []byte) { r.pieces[i].memory = memory }

// Adopt makes the replica hold a piece that was written on this node.
func (r *Replica) Adopt(i int, data []byte) {
	r.pieces[i].memory = data
	r.pieces[i].held.Store(true)
}

func (r *Replica) weight(i int) int64 { return r.node.limits.weight(len(r.Memory(i))) }

func (r *Replica) hash(i int) [HashSize]byte { return [HashSize]byte(r.hashes[i*HashSize:]) }

func (r *Replica) matchesHash(i int) bool { return Hash(r.pieces[i].memory) == r.hash(i) }

// Uses returns how many flows to other nodes have it as their version, and as their base. Reservations count too.
func (r *Replica) Uses() (asVersion, asBase int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.senders), len(r.dependents)
}

func (r *Replica) currentSenders() []*sender {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.senders
}

// attach adds a sender to one of the replica's lists. It reports false once the replica is closed.
func (r *Replica) attach(list *[]*sender, s *sender) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.closed {
		*list = append(*list, s)
	}
	return !r.closed
}

func (r *Replica) detach(list *[]*sender, s *sender) {
	r.mu.Lock()
	defer r.mu.Unlock()
	*list = slices.DeleteFunc(slices.Clone(*list), func(other *sender) bool { return other == s })
}

// Expire ends the flows whose fetchers have shown no sign of life for [AbandonedAfter]. Call it every few seconds.
func (r *Replica) Expire(now time.Time) {
	r.owner.Lock()
	defer r.owner.Unlock()
	for _, s := range r.currentSenders() {
		s.expire(now)
	}
}

// Close ends every flow that reads the replica, after which no link touches its memory. No fetch may be using it.
func (r *Replica) Close() {
	r.mu.Lock()
	r.closed = true
	readers := slices.Concat(r.senders, r.dependents)
	r.mu.Unlock()

	for _, s := range readers {
		s.replica.owner.Lock()
		s.withdraw()
		s.replica.owner.Unlock()
	}
}
