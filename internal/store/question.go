package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/internal/proto"
)

const (
	// quickPatience allows for opening a control link across the world. slowPatience is for what carries or loads a manifest.
	quickPatience, slowPatience = 3 * time.Second, 30 * time.Second
	// pageSize keeps a manifest from holding up the control stream.
	pageSize = 256 << 10
	// maxAskedAtOnce lets the silent nodes of a large cluster be waited for together.
	maxAskedAtOnce = 1024
	maxAnswering   = 4096
)

const (
	askReport   = "report"
	askLearn    = "learn"
	askDraft    = "draft"
	askManifest = "manifest"
	askAdopt    = "adopt"
	askAbort    = "abort"
	askFollow   = "follow"
)

// question is from one store to another, or to itself. docs/wire-protocol.md says which action uses what.
type question struct {
	Action  string
	Key     Key     `json:",omitzero"`
	Record  record  `json:",omitzero"`
	History history `json:",omitzero"`
	Draft   uint64  `json:",omitzero"`
	Offset  int     `json:",omitzero"`
	Base    uint64  `json:",omitzero"`
	Needs   uint64  `json:",omitzero"`
}

type answer struct {
	Failure  *proto.Error `json:",omitzero"`
	History  history      `json:",omitzero"`
	Holdings []holding    `json:",omitzero"`
	Size     int          `json:",omitzero"`
	Ahead    []string     `json:",omitzero"`
	page     []byte
}

func (s *Store) ask(ctx context.Context, node string, q question) (a answer, err error) {
	patience := quickPatience
	if q.Action == askDraft || q.Action == askManifest || q.Action == askAdopt {
		patience = slowPatience
	}
	if err := s.network.Unreachable(node); err != nil {
		return a, fmt.Errorf("it is %w", err)
	}
	if a.page, err = s.network.Ask(ctx, patience, node, q, &a); err == nil && a.Failure != nil {
		err = a.Failure
	}
	return a, err
}

// whileReachable cuts a long wait short, so that other holders are tried.
func (s *Store) whileReachable(ctx context.Context, node string) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for sleep(ctx, watchTick); ctx.Err() == nil; sleep(ctx, watchTick) {
			if err := s.network.Unreachable(node); err != nil {
				cancel(fmt.Errorf("it is %w", err))
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// blame names the node in an error that is not its own answer.
func blame(node string, err error) error {
	if _, answered := errors.AsType[*proto.Error](err); err == nil || answered || errors.Is(err, context.Canceled) {
		return err
	}
	return proto.Errorf(proto.Aborted, "node %q: %v", node, err)
}

func (s *Store) askEach(ctx context.Context, nodes []string, q question) (answers map[string]answer, silent map[string]error) {
	answers, silent = map[string]answer{}, map[string]error{}
	var mu sync.Mutex
	_ = inParallel(ctx, len(nodes), func(ctx context.Context, i int) error {
		a, err := s.ask(ctx, nodes[i], q)
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			silent[nodes[i]] = err
		} else {
			answers[nodes[i]] = a
		}
		return nil
	})
	return answers, silent
}

// broadcast asks the members, and also nodes that gossip may have lost while links have not.
func (s *Store) broadcast(ctx context.Context, q question, also ...string) (map[string]answer, map[string]error) {
	return s.askEach(ctx, slices.Compact(slices.Sorted(slices.Values(slices.Concat(s.network.Nodes(), also)))), q)
}

func inParallel(ctx context.Context, count int, f func(context.Context, int) error) error {
	all, ctx := errgroup.WithContext(ctx)
	all.SetLimit(maxAskedAtOnce)
	for i := range count {
		all.Go(func() error { return f(ctx, i) })
	}
	return all.Wait()
}

// download gets a draft's part or a manifest, a page at a time.
func (s *Store) download(ctx context.Context, node string, q question) (whole []byte, err error) {
	for {
		q.Offset = len(whole)
		a, err := s.ask(ctx, node, q)
		if err != nil {
			return nil, err
		}
		if a.Size > maxManifest || len(a.page) == 0 {
			return nil, proto.Errorf(proto.Limit, "node %q has names, shapes and hashes of more than %d MiB", node, maxManifest>>20)
		}
		if whole = append(whole, a.page...); len(whole) >= a.Size {
			return whole, nil
		}
	}
}

// Answer takes another store's question, and calls reply from another goroutine. If too many are waiting, it is left to time out.
func (s *Store) Answer(node string, encoded []byte, reply func(result any, bulk []byte)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.answering >= maxAnswering {
		return
	}
	s.answering++
	s.spawn(func() {
		var q question
		var a answer
		err := json.Unmarshal(encoded, &q)
		if err == nil && q.Action == askAdopt {
			err = s.heardAdopt(node, q.Record)
		}
		s.mu.Lock()
		if s.answering--; err == nil && q.Action != askAdopt {
			a, err = s.answer(node, q)
		}
		s.mu.Unlock()
		if err != nil && !errors.As(err, &a.Failure) {
			a.Failure = &proto.Error{Code: proto.Aborted, Text: fmt.Sprintf("node %q: %v", s.config.Node, err)}
		}
		reply(a, a.page)
	})
}

// answer needs s.mu.
func (s *Store) answer(node string, q question) (a answer, err error) {
	r := s.replicas[q.Record.ID]
	switch {
	case q.Action == askReport:
		a = s.report(q.Key)
	case q.Action == askLearn:
		s.learn(q.Key, q.History)
	case q.Action == askAbort:
		s.heardAbort(q.Record)
	case q.Action == askDraft:
		var d *Draft
		if d, err = s.wholeDraft(q.Key, q.Draft); err == nil {
			a = pageOf(d.encoded, q.Offset)
		}
	case q.Action != askManifest && q.Action != askFollow:
		err = fmt.Errorf("its daemon does not know the question %q", q.Action)
	case r == nil || r.deleted:
		err = errors.New("it does not hold that version")
	case q.Action == askManifest:
		a = pageOf(r.manifest, q.Offset)
	default:
		a.Ahead = s.follow(r, follower{node, q.Base, q.Needs})
	}
	return a, err
}

func pageOf(whole []byte, offset int) answer {
	rest := whole[min(max(offset, 0), len(whole)):]
	return answer{Size: len(whole), page: rest[:min(len(rest), pageSize)]}
}
