package weights

// A commit has two phases, so that a version is whole or invisible:
//
//	prepare   every node with a draft hands it over to a hidden replica, which no longer depends on its client
//	announce  every node learns of the version

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"p2pd/internal/proto"
)

// numbersPerMillisecond lets nodes that publish at once take different numbers, by their order in the cluster.
const numbersPerMillisecond = 1000

// maxNumber is beyond any clock, and far from overflowing.
const maxNumber = 1 << 62

// maxDraftsAtOnce bounds the goroutines of a commit.
const maxDraftsAtOnce = 1024

// checkCommit refuses a request that can make no version.
func (s *Store) checkCommit(p proto.StoreRequest) error {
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

// checkNodes refuses drafts on nodes that are not known, since asking any that a client names would let it fill the
// links' table of peers. After a restart, a group can go on over links before gossip has brought its nodes.
func (s *Store) checkNodes(ctx context.Context, drafts []proto.Draft) error {
	for {
		known := setOf(namesOf(slices.Concat(s.network.Members())))
		stranger := slices.IndexFunc(drafts, func(d proto.Draft) bool { return !known[d.Node] })
		if stranger < 0 {
			return nil
		}
		if !s.mayMeetMore() || ctx.Err() != nil {
			node := drafts[stranger].Node
			return proto.Blame(proto.AtNode(node), proto.Errorf(proto.Aborted, "node %q is not known to be in the cluster", node))
		}
		sleep(ctx, retryPause)
	}
}

// commit makes one version of drafts on any nodes.
func (s *Store) commit(ctx context.Context, key Key, p proto.StoreRequest) (record, error) {
	if err := s.checkCommit(p); err != nil {
		return record{}, err
	}
	if err := s.checkNodes(ctx, p.Drafts); err != nil {
		return record{}, err
	}

	var reserved allowance
	defer s.giveBack(&reserved)
	parts, err := s.collect(ctx, key, p, &reserved)
	if err != nil {
		return record{}, err
	}
	m := manifest{Key: key, Parts: parts, Metadata: p.Metadata, Skeleton: p.Skeleton}
	l, err := m.index()
	if err != nil {
		return record{}, proto.Errorf(proto.Mismatch, "%v", err)
	}
	if len(l.tensors) == 0 && l.skeleton == "" {
		return record{}, proto.Errorf(proto.Invalid, "there is nothing to publish: a version needs a tensor or a file")
	}

	// A doubt that lasts is no reason to refuse: the silent nodes may be gone for good, and the number allows for their clocks.
	f, err := s.settle(ctx, key)
	if err != nil {
		return record{}, err
	}
	m.Number = s.nextNumber(key, p.NewerThan, f)
	encoded, err := json.Marshal(m)
	if err != nil {
		return record{}, err
	}
	rec := record{Key: key, Number: m.Number, ID: xxh3.Hash(encoded), Origin: s.config.Node, Published: time.Now().UTC().Truncate(time.Millisecond)}
	rec.Bytes, rec.Tensors = l.measure()

	_, err = detached(ctx, s, fmt.Sprint("commit ", rec.ID), func() (any, error) {
		if err := s.prepare(rec, encoded, l, &reserved); err != nil {
			return nil, err
		}
		s.announce(rec, slices.AppendSeq(l.publishers(), maps.Keys(f.answered)))
		return nil, nil
	})
	if err != nil && ctx.Err() != nil {
		return record{}, fmt.Errorf("version %d was just being published, and may yet appear", rec.Number)
	}
	return rec, err
}

// collect gets the drafts' descriptions, and charges them to reserved.
func (s *Store) collect(ctx context.Context, key Key, p proto.StoreRequest, reserved *allowance) ([]part, error) {
	var total atomic.Int64
	total.Store(leastCost + int64(len(p.Metadata)+len(p.Skeleton))) // what the manifest has besides its parts
	admit := func(size int64) error {
		sum := total.Add(size + 1)
		if sum > proto.MaxDescription {
			return errLongDescription
		}
		return s.chargeDescription(reserved, size)
	}

	if err := s.chargeDescription(reserved, int64(len(p.Skeleton))); err != nil {
		return nil, err
	}

	parts := make([]part, len(p.Drafts))
	downloads, ctx := errgroup.WithContext(ctx)
	downloads.SetLimit(maxDraftsAtOnce)
	for i, draft := range p.Drafts {
		downloads.Go(func() error {
			encoded, err := draftBlob.Download(ctx, s.exchange, draft.Node, draftQuestion{key, draft.ID}, admit)
			if err != nil {
				return proto.Blame(proto.CulpritOf(err), aborted(err))
			}
			return json.Unmarshal(encoded, &parts[i])
		})
	}
	return parts, downloads.Wait()
}

// aborted turns a node's failure to answer into the error for the publisher. A refusal has its own code, and names its node.
func aborted(err error) error {
	if refusal, ok := errors.AsType[*proto.Error](err); ok {
		return refusal
	}
	if errors.Is(err, context.Canceled) {
		return err
	}
	return proto.Errorf(proto.Aborted, "%v", err)
}

// nextNumber follows the clock, because that is all that outlives a restart of every node.
// A node whose clock is behind goes by that of the last version, and by those of the nodes that it cannot ask.
// So it stays above the versions that it has not heard of.
func (s *Store) nextNumber(key Key, above int64, f findings) int64 {
	live, lost := s.network.Members()
	var silentClock int64
	for _, m := range slices.Concat(live, lost) {
		if f.silent[m.Name] != nil {
			silentClock = max(silentClock, m.Clock.UnixMilli())
		}
	}
	position := max(0, slices.Index(namesOf(live), s.config.Node))

	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.histories[key]
	highest := max(above, s.lastNumber, h.highest())
	millisecond := max(time.Now().UnixMilli(), silentClock+1, h.clock(), highest/numbersPerMillisecond+1)
	s.lastNumber = millisecond*numbersPerMillisecond + int64(position%numbersPerMillisecond)
	if f.alone {
		s.history(key).alone = s.lastNumber
	}
	return s.lastNumber
}

func (s *Store) prepare(rec record, encoded []byte, l *layout, reserved *allowance) error {
	r, err := s.hold(rec, encoded, l, true, reserved)
	if err != nil {
		return err
	}
	defer s.leave(r)

	err = s.adopt(r)
	if err == nil {
		err = s.askToAdopt(r)
	}
	if err != nil {
		abortTopic.AskAll(s.ctx, s.exchange, append(l.publishers(), s.config.Node), rec.ID)
	}
	return err
}

// askToAdopt waits for every answer even after a failure, or the abort could overtake the question.
func (s *Store) askToAdopt(r *replica) error {
	others := s.others(r.layout.publishers())
	_, failures := adoptTopic.Within(adoptTopic.Timeout+loadTime(r.manifest)).AskAll(s.ctx, s.exchange, others, r.record)
	for _, node := range others {
		if failures[node] != nil {
			return aborted(failures[node])
		}
	}
	return nil
}

// announce tells the members and some further nodes of a version. Those that miss it are caught up when they can be reached.
func (s *Store) announce(rec record, also []string) {
	nodes := s.membersAnd(also)
	told, _ := learnTopic.AskAll(s.ctx, s.exchange, nodes, learnQuestion{rec.Key, news{Records: []record{rec}}})

	s.mu.Lock()
	defer s.mu.Unlock()
	// Gossip may lose a member and find it again between two calls of MembersChanged.
	for _, node := range slices.AppendSeq(nodes, maps.Keys(s.members)) {
		if _, heard := told[node]; !heard {
			s.catchUp(node, true)
		}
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
