package weights

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"p2pd/internal/awake"
	"p2pd/internal/peer"
	"p2pd/internal/weights/fetch"
)

// slowestLoad is the bytes of a manifest that a node gets a second more to download and index.
const slowestLoad = 1 << 20

// replica is what this node holds of one version. Its flags say why [Store.sweep] keeps it:
//
//	on a publisher   hidden ──── the commit is announced ───▶ settled
//	on a worker      unclaimed ──▶ in use ── a fetch ends ──▶ settled
//
// A publisher's is settled as soon as it has its drafts, but counts only once it is not hidden. Any may become deleted.
type replica struct {
	record
	allowance
	manifest []byte
	layout   *layout
	pieces   *fetch.Replica
	lacking  []int // the pieces that its tensors consist of, from the first that was not held when last looked at

	hidden    bool // it has not been committed, as far as this node knows
	settled   bool // it was published here, or a fetch has completed, so that it counts for retention
	deleted   bool
	unclaimed bool // its manifest has come for workers that have yet to take it
	users     int  // views, waiting workers and downloads
	used      time.Time

	download *download

	// These are for other nodes, if this one is the version's origin or has taken over its chain.
	chain   fetch.Chain
	readers []string            // of its manifest, in the order in which they asked
	located map[string]location // where each of those nodes has said that it is
}

// hold adds a replica with no pieces, unless there is one. Either way it has one more user.
// The room that was reserved for its manifest, if any, passes to it.
func (s *Store) hold(rec record, encoded []byte, l *layout, hidden bool, reserved *allowance) (*replica, error) {
	r := &replica{record: rec, manifest: encoded, layout: l, hidden: hidden, used: awake.Now()}
	r.pieces = s.fetches.NewReplica(rec.ID, l.hashes)
	r.lacking = piecesOf(l.tensors)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.refund(reserved)
	if s.replicas[r.ID] == nil {
		if err := s.charge(&r.allowance, leastCost+describedCost*int64(len(encoded))); err != nil {
			return nil, err
		}
		s.replicas[r.ID] = r
		r.deleted = s.histories[r.Key].isDeleted(r.Number)
		place, _ := slices.BinarySearchFunc(s.named[r.Key], r, func(a, b *replica) int { return cmp.Compare(b.Number, a.Number) })
		s.named[r.Key] = slices.Insert(s.named[r.Key], place, r)
	}
	r = s.replicas[r.ID]
	r.users++
	return r, nil
}

// leave undoes hold.
func (s *Store) leave(r *replica) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.users--
	s.sweep(r.Key)
}

// load is hold, with a manifest from another node.
func (s *Store) load(ctx context.Context, rec record, node string, hidden bool) (*replica, error) {
	ctx, cancel := s.whileReachable(ctx, node)
	defer cancel()
	var reserved allowance
	defer s.giveBack(&reserved)
	admit := func(size int64) error { return s.chargeDescription(&reserved, size) }
	encoded, err := manifestBlob.Download(ctx, s.exchange, node, rec.ID, admit)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), peer.Cause(err))
	}
	if xxh3.Hash(encoded) != rec.ID {
		return nil, errors.New("its manifest does not match its checksum")
	}
	var m manifest
	if err := json.Unmarshal(encoded, &m); err != nil {
		return nil, err
	}
	l, err := m.index()
	if err != nil {
		return nil, fmt.Errorf("its manifest is malformed: %w", err)
	}
	return s.hold(rec, encoded, l, hidden, &reserved)
}

// whileReachable cuts a long wait for a node short, so that other holders are tried.
func (s *Store) whileReachable(ctx context.Context, node string) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for ctx.Err() == nil {
			sleep(ctx, fetch.WatchInterval)
			if err := s.network.Unreachable(node); err != nil {
				cancel(fmt.Errorf("it is %w", err))
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// loadTime is how much longer another node may need for a manifest because of its size.
func loadTime(manifest []byte) time.Duration {
	return time.Duration(len(manifest)/slowestLoad) * time.Second
}

// delete ends the replica's fetch. Its memory goes once nobody uses it. It needs s.mu.
func (r *replica) delete() {
	r.hidden = false
	r.deleted = true
	if r.download != nil {
		r.download.cancel()
	}
}

// isWhole reports whether it holds all its tensors. It needs s.mu.
func (r *replica) isWhole() bool {
	for len(r.lacking) > 0 && r.pieces.Has(r.lacking[0]) {
		r.lacking = r.lacking[1:]
	}
	return len(r.lacking) == 0
}

// replicaTable is a Store as package fetch sees it.
type replicaTable struct{ store *Store }

func (t replicaTable) Find(version, base uint64) (pieces, basePieces *fetch.Replica) {
	s := t.store
	s.mu.Lock()
	defer s.mu.Unlock()
	r, err := s.offered(version)
	if err != nil {
		return nil, nil
	}

	r.used = awake.Now()
	if b := s.replicas[base]; b != nil {
		return r.pieces, b.pieces
	}
	return r.pieces, nil
}

func (t replicaTable) Unreachable(node string) error { return t.store.network.Unreachable(node) }

// SenderEnded may have let an old version go. It is called under a replica's lock, which comes after the store's.
func (t replicaTable) SenderEnded(pieces *fetch.Replica) {
	s := t.store
	go func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if r := s.replicas[pieces.Version()]; r != nil {
			s.sweep(r.Key)
		}
	}()
}
