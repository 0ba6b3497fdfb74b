package store

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"

	"p2pd/internal/proto"
)

const (
	// maxAhead is how many of the nodes ahead in the chain are tried for a piece before its publisher.
	maxAhead = 8
	// retryPause is between rounds that have brought nothing.
	retryPause = 200 * time.Millisecond
)

// errNowhere ends a round in which every node that was asked for something said that it does not have it.
var errNowhere = errors.New("no node holds all of it any more")

// setback ends a round in which a node failed to deliver.
type setback struct {
	node  string
	cause error
}

func (s *setback) Error() string { return fmt.Sprintf("node %q: %v", s.node, s.cause) }

// pull brings pieces of one replica from other nodes. Its goroutine owns it, but for what Store.mu guards.
type pull struct {
	store   *Store
	replica *replica
	pieces  []int // in order
	base    *replica
	bases   []int // by piece: the base's counterpart. It is nil once differences have proved unsound

	cancel context.CancelFunc
	wake   chan struct{}
	done   chan struct{}

	// Store.mu guards these.
	events []event
	asking string // the node that was last asked
	err    error
}

// follower is a node in a version's chain, with the version that it has already.
type follower struct {
	node string
	base uint64
}

// follow puts a node at the end of the chain, unless it has a place, and returns those ahead of it, nearest first.
// A node that can be sent differences follows only those that can make them too. It needs s.mu.
func (s *Store) follow(r *replica, f follower) (ahead []string) {
	if s.replicas[f.base] == nil {
		f.base = 0
	}
	place := slices.IndexFunc(r.followers, func(other follower) bool { return other.node == f.node })
	if place < 0 {
		place, r.followers = len(r.followers), append(r.followers, f)
	}
	r.followers[place] = f
	for _, other := range slices.Backward(r.followers[:place]) {
		if len(ahead) < maxAhead && (f.base == 0 || f.base == other.base) {
			ahead = append(ahead, other.node)
		}
	}
	return ahead
}

// startPull needs s.mu.
func (s *Store) startPull(r *replica, pieces []int) error {
	var size int64
	for _, i := range pieces {
		size += int64(int(r.layout.sizes[i]) - len(r.pieces[i].memory)) // a pull that failed has left its memory
	}
	memory, err := s.allocate(&r.allowance, size)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(s.ctx)
	p := &pull{store: s, replica: r, pieces: pieces, base: s.baseFor(r), cancel: cancel, wake: make(chan struct{}, 1), done: make(chan struct{})}
	for _, i := range pieces {
		piece := &r.pieces[i]
		if piece.coming = true; piece.memory == nil {
			piece.memory, memory = memory[:r.layout.sizes[i]], memory[r.layout.sizes[i]:]
		}
	}
	if !s.spawn(func() { p.end(p.run(ctx)) }) {
		return s.ctx.Err()
	}
	r.pull = p
	p.use(+1)
	return nil
}

// baseFor returns the newest earlier version that has been fetched here, or else published here.
func (s *Store) baseFor(r *replica) (base *replica) {
	for _, other := range s.replicas {
		if other.Key == r.Key && other.Number < r.Number && other.settled && !other.hidden && !other.deleted && (base == nil || other.Number > base.Number) {
			base = other
		}
	}
	return base
}

func (p *pull) use(change int) {
	if p.replica.users += change; p.base != nil {
		p.base.users += change
	}
}

func (p *pull) wants(piece int) bool {
	_, found := slices.BinarySearch(p.pieces, piece)
	return found
}

func (p *pull) run(ctx context.Context) error {
	s, r := p.store, p.replica
	if p.base != nil {
		p.bases = r.layout.counterparts(p.base.layout)
	}
	return s.persist(ctx, r.record, r.layout.publishers(), func(holders []holding) (bool, error) {
		pass := &pass{pull: p, ahead: p.joinChain(ctx, holders), holders: holders, sources: map[string]*source{}, tried: map[int]int{}}
		return pass.run(ctx)
	})
}

// joinChain asks the origin for a place, or if that has lost the version, the first node that is not still fetching it.
func (p *pull) joinChain(ctx context.Context, holders []holding) []string {
	i := slices.IndexFunc(holders, func(h holding) bool { return h.Node == h.Origin })
	if i < 0 {
		if i = slices.IndexFunc(holders, func(h holding) bool { return !h.Pulling }); i < 0 {
			return nil
		}
	}
	a, _ := p.store.ask(ctx, holders[i].Node, question{Action: askFollow, Record: record{ID: p.replica.ID}, Base: p.baseID()}) // without a place it asks the holders
	return a.Ahead
}

func (p *pull) baseID() uint64 {
	if p.bases == nil {
		return 0
	}
	return p.base.ID
}

// persist repeats a round until it succeeds. The first counts on the origin, and the others on what a survey finds.
// It gives up when nobody has what is missing, or when those who might have been out of reach for the grace period.
func (s *Store) persist(ctx context.Context, rec record, publishers []string, round func([]holding) (progress bool, err error)) error {
	f := findings{holdings: []holding{{record: rec, Node: rec.Origin}}}
	mayReturn := func(node string) bool {
		return f.silent[node] != nil && !errors.Is(f.silent[node], syscall.ECONNREFUSED)
	}
	for barren, since := 0, time.Now(); ; {
		progress, err := round(f.of(rec.ID))
		if barren++; progress {
			barren, since = 0, time.Now()
		}
		_, final := errors.AsType[*proto.Error](err)
		switch {
		case err == nil, final:
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, errNowhere) && barren > 2 && !slices.ContainsFunc(publishers, mayReturn):
			return fmt.Errorf("%w: node %q published it, and has restarted, stopped or given it up since%s", err, rec.Origin, f.silence())
		case time.Since(since) > s.config.Grace && barren > 2:
			return fmt.Errorf("nothing has arrived for %v: %w%s", s.config.Grace, err, f.silence())
		case barren > 1:
			sleep(ctx, retryPause)
		}
		f = s.survey(ctx, rec.Key, publishers...)
	}
}

func (f findings) silence() string {
	nodes := slices.Sorted(maps.Keys(f.silent))
	if len(nodes) == 0 {
		return ""
	}
	text := fmt.Sprintf("; node %q cannot be asked: %v", nodes[0], f.silent[nodes[0]])
	if len(nodes) > 1 {
		text += proto.Clip("; nor can " + strings.Join(nodes[1:], ", "))
	}
	return text
}

func (p *pull) end(err error) {
	s, r := p.store, p.replica
	p.cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, i := range p.pieces {
		r.pieces[i].coming = false
	}
	s.serveParked(r, p.pieces)
	if r.pull, p.err = nil, err; err == nil {
		r.settled, r.used = true, time.Now()
	}
	p.use(-1)
	s.sweep(false)
	close(p.done)
}

func (p *pull) describe() string {
	p.store.mu.Lock()
	defer p.store.mu.Unlock()
	var arrived, total uint64
	for _, i := range p.pieces {
		size := uint64(p.replica.layout.sizes[i])
		if total += size; p.replica.has(i) {
			arrived += size
		}
	}
	text := fmt.Sprintf("%s of %s of version %d have arrived", humanize.IBytes(arrived), humanize.IBytes(total), p.replica.Number)
	if p.asking != "" {
		text += fmt.Sprintf(", and node %q has been asked for more", p.asking)
	}
	return text
}
