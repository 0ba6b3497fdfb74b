package weights

// A commit has two phases, so that a version is whole or invisible:
//
//	prepare   every node with a draft hands it over to a hidden replica, which no longer depends on its client
//	announce  every node learns of the version

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"p2pd/internal/proto"
)

// places is how many numbers each millisecond has, so that nodes which publish at once take different ones.
const places = 1000

// maxNumber is beyond any clock, and far from overflowing.
const maxNumber = 1 << 62

// Proposal is what a publisher commits: the fields of proto.StoreRequest.
type Proposal struct {
	Drafts   []proto.Draft
	Metadata json.RawMessage
	// NewerThan is the last number that the publisher got. It may outlive the memory of every node.
	NewerThan int64
}

func (p Proposal) check() error {
	distinct := map[proto.Draft]bool{}
	for _, d := range p.Drafts {
		distinct[d] = true
	}
	switch {
	case len(p.Drafts) == 0 || len(distinct) < len(p.Drafts):
		return proto.Errorf(proto.Invalid, "a version needs drafts, each named once")
	case len(p.Metadata) > proto.MaxMetadata:
		return proto.Errorf(proto.Limit, "the metadata takes more than %d MiB", proto.MaxMetadata>>20)
	case p.NewerThan > maxNumber:
		return proto.Errorf(proto.Invalid, "no version is numbered %d", p.NewerThan)
	}
	return nil
}

// Commit makes one version of drafts on any nodes, and returns its number and size.
func (s *Store) Commit(ctx context.Context, key Key, p Proposal) (number, bytes int64, err error) {
	if err := p.check(); err != nil {
		return 0, 0, err
	}
	var reserved allowance
	defer s.giveBack(&reserved)
	parts, err := s.collect(ctx, key, p, &reserved)
	if err != nil {
		return 0, 0, err
	}
	m := manifest{Key: key, Parts: parts, Metadata: p.Metadata}
	l, err := m.index()
	if err != nil {
		return 0, 0, proto.Errorf(proto.Mismatch, "%v", err)
	}
	if len(l.tensors) == 0 {
		return 0, 0, proto.Errorf(proto.Invalid, "there is nothing to publish: a version needs a tensor or a file")
	}
	// A doubt that lasts is no reason to refuse: the silent nodes may be gone for good, and the number allows for their clocks.
	f, err := s.settle(ctx, key)
	if err != nil {
		return 0, 0, err
	}
	m.Number = s.nextNumber(key, p.NewerThan, f)
	encoded, err := json.Marshal(m)
	if err != nil {
		return 0, 0, err
	}
	rec := record{Key: key, Number: m.Number, ID: xxh3.Hash(encoded), Origin: s.config.Node, Published: time.Now().UTC().Truncate(time.Millisecond)}
	rec.Bytes, rec.Tensors = l.measure()
	_, err = detached(ctx, s, fmt.Sprint("commit ", rec.ID), func() (any, error) {
		if err := s.prepare(rec, encoded, l, &reserved); err != nil {
			return nil, err
		}
		told := slices.AppendSeq(l.publishers(), maps.Keys(f.answered))
		s.broadcast(s.ctx, question{Action: askLearn, Key: key, History: history{Records: []record{rec}}}, told...)
		return nil, nil
	})
	if err != nil && ctx.Err() != nil {
		return 0, 0, fmt.Errorf("version %d was being committed, and may yet appear", rec.Number)
	}
	return rec.Number, rec.Bytes, err
}

// collect gets the drafts' descriptions, and charges them to reserved.
func (s *Store) collect(ctx context.Context, key Key, p Proposal, reserved *allowance) ([]part, error) {
	var total atomic.Int64
	total.Store(leastCost + int64(len(p.Metadata))) // what the manifest has besides its parts
	admit := func(size int64) error {
		if total.Add(size+1) > proto.MaxDescription {
			return errLongDescription
		}
		return s.chargeDescription(reserved, size)
	}
	drafts := p.Drafts
	parts := make([]part, len(drafts))
	err := inParallel(ctx, len(drafts), func(ctx context.Context, i int) error {
		encoded, err := s.download(ctx, drafts[i].Node, question{Action: askDraft, Key: key, Draft: drafts[i].ID}, admit)
		if err != nil {
			return blame(drafts[i].Node, err)
		}
		return json.Unmarshal(encoded, &parts[i])
	})
	return parts, err
}

// nextNumber follows the clock, because that is all that outlives a restart of every node.
// A node whose clock is behind goes by that of the last version, and by those of the nodes that it cannot ask.
// So it stays above the versions that it has not heard of.
func (s *Store) nextNumber(key Key, above int64, f findings) int64 {
	silentClock := s.network.LatestClock(slices.Collect(maps.Keys(f.silent)))
	live, _ := s.network.Members()
	place, _ := slices.BinarySearch(slices.Sorted(slices.Values(live)), s.config.Node)
	s.mu.Lock()
	defer s.mu.Unlock()
	sh := s.shelves[key]
	tick := max(time.Now().UnixMilli(), silentClock.UnixMilli()+1, sh.clock(), max(above, s.lastNumber, sh.highest())/places+1)
	s.lastNumber = tick*places + int64(place%places)
	if f.alone {
		s.shelf(key).alone = s.lastNumber
	}
	return s.lastNumber
}

func (s *Store) prepare(rec record, encoded []byte, l *layout, reserved *allowance) error {
	r, err := s.hold(rec, encoded, l, true, reserved)
	if err != nil {
		return err
	}
	defer s.leave(r)
	others := slices.DeleteFunc(l.publishers(), func(node string) bool { return node == s.config.Node })
	if err = s.adopt(r); err == nil {
		// One failure does not cut the others short, or the abort could overtake them.
		err = inParallel(s.ctx, len(others), func(_ context.Context, i int) error {
			_, err := s.ask(s.ctx, others[i], question{Action: askAdopt, Record: rec, patience: slowPatience + loadTime(encoded)})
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
