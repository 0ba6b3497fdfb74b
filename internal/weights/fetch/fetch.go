package fetch

import (
	"crypto/subtle"
	"encoding/binary"

	"github.com/zeebo/xxh3"
)

// Plan says what a fetch is to bring.
type Plan struct {
	// Pieces are in rising order, which is the one that a chain relies on. Each must have memory.
	Pieces []int
	// Publisher returns the node on which a piece was written.
	Publisher func(piece int) string
	// Base is an earlier version, or nil. It must not be closed before the fetch is.
	Base *Replica
	// Counterparts has, for each piece of the version, the base's piece with the same elements, or NoPiece.
	Counterparts []int
}

// Fetch brings pieces into a replica, in one round or several. A replica has one at a time, which one goroutine drives.
type Fetch struct {
	replica *Replica
	plan    Plan
	rounds  int

	// The replica's owner guards these. See Progress.
	received map[string]int64
	reused   int64
}

// Fetch starts a fetch, which must be closed. Until then, nodes that follow this one may wait for its pieces.
func (r *Replica) Fetch(plan Plan) *Fetch {
	r.owner.Lock()
	defer r.owner.Unlock()
	for _, i := range plan.Pieces {
		r.pieces[i].coming = true
	}
	return &Fetch{replica: r, plan: plan, received: map[string]int64{}}
}

// Close tells the nodes that wait for pieces that no more will come. The last round must have been closed.
func (f *Fetch) Close() {
	r := f.replica
	r.owner.Lock()
	defer r.owner.Unlock()
	for _, i := range f.plan.Pieces {
		r.pieces[i].coming = false
	}
	for _, s := range r.currentSenders() {
		s.refuseParked()
	}
}

// Base returns the version from which the fetch takes differences, or 0.
func (f *Fetch) Base() uint64 {
	if f.plan.Counterparts == nil {
		return 0
	}
	return f.plan.Base.Version()
}

// Follower describes the fetch to the chain's keeper, ahead of a round that will make claims or will not.
func (f *Fetch) Follower(claims bool) Follower {
	follower := Follower{Node: f.replica.node.name, Base: f.Base(), Claims: claims, Continues: f.rounds > 0}
	var wants, needs []byte
	for _, piece := range f.plan.Pieces {
		wants = binary.LittleEndian.AppendUint32(wants, uint32(piece))
		if !f.isUnchanged(piece) {
			needs = binary.LittleEndian.AppendUint32(needs, uint32(piece))
		} else if claims {
			follower.Held.add(piece)
		}
	}
	follower.Wants, follower.Needs = xxh3.Hash(wants), xxh3.Hash(needs)

	for piece := range f.replica.pieces {
		if claims && f.replica.Has(piece) {
			follower.Held.add(piece)
		}
	}
	return follower
}

// counterpart returns NoPiece unless the node holds the piece's counterpart.
func (f *Fetch) counterpart(piece int) int {
	if f.plan.Counterparts == nil || !f.plan.Base.Has(f.plan.Counterparts[piece]) {
		return NoPiece
	}
	return f.plan.Counterparts[piece]
}

func (f *Fetch) isUnchanged(piece int) bool {
	counterpart := f.counterpart(piece)
	return counterpart != NoPiece && f.plan.Base.hash(counterpart) == f.replica.hash(piece)
}

// distrustBase follows a piece that did not match its hash. The fault may be in either node's base.
func (f *Fetch) distrustBase() { f.plan.Counterparts = nil }

// arrival is a piece that is ready to be checked.
type arrival struct {
	wanted
	source *source // nil for an unchanged piece, which is still to be copied from the base
}

// check reports whether the piece is now right. It needs no lock, since nothing else touches a piece between landing and being held.
func (f *Fetch) check(a arrival) bool {
	memory := f.replica.Memory(a.piece)
	if a.source == nil {
		copy(memory, f.plan.Base.Memory(a.counterpart))
		return f.replica.matchesHash(a.piece)
	}

	// A source sends the piece or, if it has the base too, the XOR of the two. The hash tells which.
	if f.replica.matchesHash(a.piece) {
		return true
	}
	if a.counterpart == NoPiece {
		return false
	}
	subtle.XORBytes(memory, memory, f.plan.Base.Memory(a.counterpart))
	return f.replica.matchesHash(a.piece)
}
