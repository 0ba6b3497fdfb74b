package store

// A commit has two phases, so that a version is whole or invisible:
//
//	prepare   every node with a draft hands it over to a hidden replica, which no longer depends on its client
//	announce  every node learns of the version

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"p2pd/internal/proto"
)

// places is how many numbers each millisecond has, so that nodes which publish at once take different ones.
const places = 1000

// Commit makes one version of drafts on any nodes, and returns its number and size.
func (s *Store) Commit(ctx context.Context, key Key, drafts []proto.Draft) (number, bytes int64, err error) {
	parts, err := s.collect(ctx, key, drafts)
	if err != nil {
		return 0, 0, err
	}
	m := manifest{Key: key, Parts: parts}
	l, err := m.index()
	if err != nil {
		return 0, 0, proto.Errorf(proto.Mismatch, "%v", err)
	}
	if err := s.refresh(ctx, key); err != nil {
		return 0, 0, err
	}
	m.Number = s.nextNumber(key)
	encoded, err := json.Marshal(m)
	if err != nil {
		return 0, 0, err
	}
	rec := record{Key: key, Number: m.Number, ID: xxh3.Hash(encoded), Origin: s.config.Node, Published: time.Now().UTC().Truncate(time.Millisecond)}
	rec.Bytes, rec.Tensors = l.measure()
	err = s.detached(ctx, fmt.Sprint("commit ", rec.ID), func() error {
		if err := s.prepare(rec, encoded, l); err != nil {
			return err
		}
		s.broadcast(s.ctx, question{Action: askLearn, Key: key, History: history{Records: []record{rec}}}, l.publishers()...)
		return nil
	})
	if err != nil && ctx.Err() != nil {
		return 0, 0, fmt.Errorf("version %d was being committed, and may yet appear", rec.Number)
	}
	return rec.Number, rec.Bytes, err
}

func (s *Store) collect(ctx context.Context, key Key, drafts []proto.Draft) ([]part, error) {
	distinct := map[proto.Draft]bool{}
	for _, d := range drafts {
		distinct[d] = true
	}
	if len(drafts) == 0 || len(distinct) < len(drafts) {
		return nil, proto.Errorf(proto.Invalid, "a version needs drafts, each named once")
	}
	parts := make([]part, len(drafts))
	var total atomic.Int64
	err := inParallel(ctx, len(drafts), func(ctx context.Context, i int) error {
		encoded, err := s.download(ctx, drafts[i].Node, question{Action: askDraft, Key: key, Draft: drafts[i].ID})
		if err != nil {
			return blame(drafts[i].Node, err)
		}
		if total.Add(int64(len(encoded)+1)) > maxManifest-leastCost {
			return proto.Errorf(proto.Limit, "the names, shapes and hashes of all ranks take more than %d MiB", maxManifest>>20)
		}
		return json.Unmarshal(encoded, &parts[i])
	})
	return parts, err
}

// nextNumber follows the clock, because that is all that outlives a restart of every node.
func (s *Store) nextNumber(key Key) int64 {
	place, _ := slices.BinarySearch(slices.Sorted(slices.Values(s.network.Nodes())), s.config.Node)
	s.mu.Lock()
	defer s.mu.Unlock()
	tick := max(time.Now().UnixMilli(), max(s.lastNumber, s.shelves[key].highest())/places+1)
	s.lastNumber = tick*places + int64(place%places)
	return s.lastNumber
}

func (s *Store) prepare(rec record, encoded []byte, l *layout) error {
	r, err := s.hold(rec, encoded, l, true)
	if err != nil {
		return err
	}
	defer s.leave(r)
	others := slices.DeleteFunc(l.publishers(), func(node string) bool { return node == s.config.Node })
	if err = s.adopt(r); err == nil {
		// One failure does not cut the others short, or the abort could overtake them.
		err = inParallel(s.ctx, len(others), func(_ context.Context, i int) error {
			_, err := s.ask(s.ctx, others[i], question{Action: askAdopt, Record: rec})
			return blame(others[i], err)
		})
	}
	if err != nil {
		s.askEach(s.ctx, append(others, s.config.Node), question{Action: askAbort, Record: rec})
	}
	return err
}

func (s *Store) heardAdopt(origin string, rec record) error {
	r, err := s.load(s.ctx, rec, origin, true)
	if err != nil {
		return err
	}
	defer s.leave(r)
	return s.adopt(r)
}

// heardAbort needs s.mu.
func (s *Store) heardAbort(rec record) {
	if r := s.replicas[rec.ID]; r != nil && r.hidden {
		r.hidden, r.deleted = false, true
		s.sweep(r.Key)
	}
}

// measure counts tied tensors, but not their bytes.
func (l *layout) measure() (bytes int64, tensors int) {
	for _, piece := range piecesOf(l.tensors) {
		bytes += int64(l.sizes[piece])
	}
	for _, t := range l.tensors {
		if !t.Filler {
			tensors++
		}
	}
	return bytes, tensors
}
