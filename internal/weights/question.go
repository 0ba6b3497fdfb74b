package weights

import (
	"cmp"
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
	// pagesInFlight keeps a long path busy, within what may wait on a control stream.
	pagesInFlight = 4
	// slowestLoad is the bytes of a manifest that a node gets a second more to download and index.
	slowestLoad = 1 << 20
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

var errLongDescription = proto.Errorf(proto.Limit,
	"the names, shapes and hashes of all ranks take more than %d MiB: publish the model in parts, under several names", proto.MaxDescription>>20)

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

	patience time.Duration   // for the answer, if not quickPatience
	lost     map[string]bool // the nodes that get only lostPatience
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
	patience := cmp.Or(q.patience, quickPatience)
	if q.lost[node] {
		patience = lostPatience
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
	live, _ := s.network.Members()
	return s.askEach(ctx, slices.Compact(slices.Sorted(slices.Values(slices.Concat(live, also)))), q)
}

func inParallel(ctx context.Context, count int, f func(context.Context, int) error) error {
	all, ctx := errgroup.WithContext(ctx)
	all.SetLimit(maxAskedAtOnce)
	for i := range count {
		all.Go(func() error { return f(ctx, i) })
	}
	return all.Wait()
}

// loadTime is how much longer another node may need for a manifest because of its size.
func loadTime(manifest []byte) time.Duration {
	return time.Duration(len(manifest)/slowestLoad) * time.Second
}

// download gets a draft's part or a manifest, in pages. admit is told its size first, and may refuse it.
func (s *Store) download(ctx context.Context, node string, q question, admit func(size int64) error) ([]byte, error) {
	q.patience = slowPatience
	first, err := s.ask(ctx, node, q)
	if err != nil {
		return nil, err
	}
	if first.Size > proto.MaxDescription || first.Size < 0 {
		return nil, errLongDescription
	}
	if err := admit(int64(first.Size)); err != nil {
		return nil, err
	}

	whole := make([]byte, first.Size)
	pages, ctx := errgroup.WithContext(ctx)
	pages.SetLimit(pagesInFlight)
	for offset := copy(whole, first.page); offset < len(whole) && ctx.Err() == nil; offset += pageSize {
		next := q
		next.Offset = offset
		pages.Go(func() error {
			a, err := s.ask(ctx, node, next)
			if err == nil && len(a.page) != min(pageSize, len(whole)-offset) {
				err = fmt.Errorf("it sent a page of %d bytes", len(a.page))
			}
			copy(whole[offset:min(offset+pageSize, len(whole))], a.page)
			return err
		})
	}
	cause := ctx.Err() // Wait cancels ctx
	return whole, cmp.Or(pages.Wait(), cause)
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
