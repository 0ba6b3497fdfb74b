package weights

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

	"p2pd/internal/awake"
	"p2pd/internal/proto"
)

// retryPause is between rounds that have brought nothing.
const retryPause = 200 * time.Millisecond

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
	p := &pull{store: s, replica: r, pieces: pieces, cancel: cancel, wake: make(chan struct{}, 1), done: make(chan struct{})}
	p.chooseBase()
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

// chooseBase takes the newest earlier version of which the node holds most that it needs, or else the one of which it holds the most. It needs Store.mu.
func (p *pull) chooseBase() {
	most := 0
	for _, other := range p.store.named[p.replica.Key] {
		if other.Number >= p.replica.Number || !other.counts() || 2*most > len(p.pieces) {
			continue
		}
		bases, held := p.replica.layout.counterparts(other.layout), 0
		for _, piece := range p.pieces {
			if other.has(bases[piece]) {
				held++
			}
		}
		if held > most {
			most, p.base, p.bases = held, other, bases
		}
	}
}

// baseOf returns the piece's counterpart, if the node holds it.
func (p *pull) baseOf(piece int) int {
	p.store.mu.Lock()
	defer p.store.mu.Unlock()
	if p.bases == nil || !p.base.has(p.bases[piece]) {
		return noPiece
	}
	return p.bases[piece]
}

func (p *pull) unchanged(piece, base int) bool {
	return base != noPiece && p.base.layout.hash(base) == p.replica.layout.hash(piece)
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
	defer s.reserve(r.layout.publishers(), r.ID, p.baseID())()
	return s.persist(ctx, r.record, r.layout.publishers(), func(holders []holding) (bool, error) {
		pass := &pass{pull: p, ahead: p.joinChain(ctx, holders), holders: holders, sources: map[string]*source{}, tried: map[int]int{}}
		return pass.run(ctx)
	})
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
	for barren, since := 0, awake.Now(); ; {
		progress, err := round(f.of(rec.ID))
		if barren++; progress {
			barren, since = 0, awake.Now()
		}
		_, final := errors.AsType[*proto.Error](err)
		switch {
		case err == nil, final:
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, errNowhere) && barren > 2 && len(f.mayReturn()) == 0:
			return fmt.Errorf("%w: node %q published it, and has restarted, stopped or given it up since%s", err, rec.Origin, f.silence())
		case awake.Since(since) > s.config.Grace && barren > 2:
			return fmt.Errorf("nothing has arrived for %v: %w%s", s.config.Grace, err, f.silence())
		case barren > 1:
			sleep(ctx, retryPause)
		}
		f = s.survey(ctx, rec.Key, s.membersAnd(append(f.mayReturn(), publishers...)), nil)
	}
}

// mayReturn lists the silent nodes, but for those whose daemon is known to have gone, and its store with it.
func (f findings) mayReturn() (nodes []string) {
	for node, cause := range f.silent {
		if !errors.Is(cause, syscall.ECONNREFUSED) {
			nodes = append(nodes, node)
		}
	}
	return nodes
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
		r.settled, r.used = true, awake.Now()
	}
	p.use(-1)
	s.sweep(r.Key)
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
