package simulation

import (
	"bytes"
	"fmt"
	"slices"
	"unsafe"

	"p2pd/internal/weights/fetch"
)

// Pieces are tiny, so that a seed has many for little time, and windows hold only a few.
var fetchLimits = fetch.Limits{PieceSize: 64, MinWindow: 64, MaxWindow: 320}

const baseID, versionID = 1, 2

// weights is a world's one version, the version before it, and who holds and fetches them.
type weights struct {
	base, version [][]byte // by piece
	publishers    []string // likewise
	chain         fetch.Chain
	stores        []*store
	sites         map[string]int // by node
	importers     map[siteAndPiece]string
	victim        string // the one node that fails, if that is all that goes wrong
	crossedAgain  string // how a piece has crossed to a site that had it, other than through the victim
}

// store is one node's replicas. Either may be nil.
type store struct {
	world         *world
	node          *node
	fetches       *fetch.Node
	base, version *replica
	fetcher       *fetcher
}

// replica is a real one, with what the simulation must know to check it.
type replica struct {
	*fetch.Replica
	name    string
	memory  []byte // of all pieces
	initial []bool // by piece: it was held from the start
	rotten  bool   // a held piece has a wrong bit
	freed   bool
	// writable says that a round is open, so that links may touch pieces that are not held.
	writable bool
}

// addWeights gives each node a store, in which any pieces of the two versions may be.
func (w *world) addWeights() {
	count := 1 + w.IntN(24)
	owners := [2]string{w.nodes[w.IntN(len(w.nodes))].name, w.nodes[w.IntN(len(w.nodes))].name}
	firstOfSecond := w.IntN(2 * count) // so half of the versions are not sharded
	for i := range count {
		old := noise[w.IntN(1<<20):][:1+w.Int64N(fetchLimits.PieceSize)]
		changed := bytes.Clone(old)
		if !w.oneIn(4) {
			changed[w.IntN(len(changed))]++
		}
		owner := owners[0]
		if i >= firstOfSecond {
			owner = owners[1]
		}
		w.weights.base = append(w.weights.base, old)
		w.weights.version = append(w.weights.version, changed)
		w.weights.publishers = append(w.weights.publishers, owner)
	}

	w.addSites()
	for _, n := range w.nodes {
		s := &store{world: w, node: n}
		s.fetches = fetch.NewNode(n.name, n.flows, fetchLimits, s)
		hasStrays := w.oneIn(3)
		s.version = s.newReplica(versionID, w.weights.version, func(i int) bool {
			return w.weights.publishers[i] == n.name || hasStrays && w.oneIn(2)
		})
		if !w.oneIn(3) {
			isWhole := w.oneIn(2)
			s.base = s.newReplica(baseID, w.weights.base, func(int) bool { return isWhole || w.oneIn(2) })
		}
		w.weights.stores = append(w.weights.stores, s)
	}
}

func (s *store) newReplica(id uint64, pieces [][]byte, holds func(piece int) bool) *replica {
	var hashes []byte
	for _, data := range pieces {
		hash := fetch.Hash(data)
		hashes = append(hashes, hash[:]...)
	}
	r := &replica{Replica: s.fetches.NewReplica(id, hashes), name: fmt.Sprintf("version %d on %s", id, s.node.name)}
	r.memory = make([]byte, int64(len(pieces))*fetchLimits.PieceSize)

	for i, data := range pieces {
		memory := r.memory[int64(i)*fetchLimits.PieceSize:][:len(data)]
		r.SetMemory(i, memory)
		if holds(i) {
			copy(memory, data)
			r.Adopt(i, memory)
		}
		r.initial = append(r.initial, r.Has(i))
	}
	return r
}

// Find still gives a replica that has been freed, as a real store's does when the two cross.
func (s *store) Find(version, base uint64) (*fetch.Replica, *fetch.Replica) {
	if version != versionID {
		s.world.violate("%s was asked for version %d", s.node.name, version)
	}
	if s.version.freed && s.world.oneIn(2) {
		return nil, nil
	}
	if base == baseID && s.base != nil {
		return s.version.Replica, s.base.Replica
	}
	return s.version.Replica, nil
}

func (*store) SenderEnded(*fetch.Replica) {}
func (*store) Unreachable(string) error   { return nil }

func (s *store) replicas() []*replica {
	return slices.DeleteFunc([]*replica{s.version, s.base}, func(r *replica) bool { return r == nil })
}

// free is what retention or a deletion does. A fetch that uses the replica ends first.
func (s *store) free(r *replica) {
	if s.fetcher != nil {
		s.fetcher.cancel()
	}
	r.Close()
	r.freed = true
}

// rot flips a bit of a held piece.
func (r *replica) rot(piece int) {
	if r.Has(piece) {
		r.Memory(piece)[0] ^= 1
		r.rotten = true
	}
}

// touchPiece is the part of world.touch that knows replicas.
func (w *world) touchPiece(memory []byte) {
	if len(memory) == 0 || int64(len(memory)) > fetchLimits.PieceSize {
		return
	}
	for _, s := range w.weights.stores {
		for _, r := range s.replicas() {
			offset := uintptr(unsafe.Pointer(&memory[0])) - uintptr(unsafe.Pointer(&r.memory[0]))
			if offset >= uintptr(len(r.memory)) {
				continue
			}

			piece := int(offset) / int(fetchLimits.PieceSize)
			switch {
			case r.freed:
				w.violate("a link touched %s after it had been freed", r.name)
			case !r.Has(piece) && !r.writable:
				w.violate("a link touched piece %d of %s after the fetch had ended", piece, r.name)
			case r == s.base:
				w.seen["difference"]++
			case r.Has(piece) && !r.initial[piece]:
				w.seen["piece passed on"]++
			}
		}
	}
}

// checkReplicas holds that every piece that a fetch has brought is exact, and that no flow is left.
func (w *world) checkReplicas() {
	for _, s := range w.weights.stores {
		for i, want := range w.weights.version {
			fetched := s.version.Has(i) && !s.version.initial[i]
			if fetched && !bytes.Equal(s.version.Memory(i), want) {
				w.violate("piece %d of %s has wrong bytes", i, s.version.name)
			}
		}
		for _, r := range s.replicas() {
			asVersion, asBase := r.Uses()
			if asVersion+asBase > 0 {
				w.violate("%s is still used by %d flows", r.name, asVersion+asBase)
			}
		}
	}
}
