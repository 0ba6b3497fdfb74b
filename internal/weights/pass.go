package weights

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"p2pd/internal/awake"
	"p2pd/internal/fifo"
	"p2pd/internal/stripe"
)

const (
	// window is how many pieces are asked for at once: 128 MiB, which fills 17 Gbit/s at 60 ms. They land in place, so it costs no memory.
	window = 512
	// stallLimit is how long a node that answers may send no piece. It also breaks a chain that has become a ring.
	stallLimit = 10 * time.Second
	watchTick  = 250 * time.Millisecond
)

var (
	errStalled = errors.New("it has stopped sending")
	errCorrupt = errors.New("a piece that it sent does not match its hash")
)

// pass is one round of a pull. It tries each piece at the nodes ahead in the chain, then at its publisher, then at other holders.
type pass struct {
	*pull
	ahead   []string
	holders []holding

	fresh   []int           // not yet asked for
	again   fifo.Queue[int] // to be asked for at their next node
	tried   map[int]int     // by piece: how many nodes
	sources map[string]*source
	flying  int
	gained  int
	setback error
}

// source is a node that one pass asks.
type source struct {
	pull     *pull
	node     string
	transfer uint64
	awaited  map[int]bool
	heard    time.Time
	failed   bool
}

// event is a piece that has landed, pieces that a source lacks, or the end of its links.
type event struct {
	source *source
	landed int
	lacks  []int
	down   error
}

func (src *source) key(piece int) stripe.Key {
	return stripe.Key{Flow: src.transfer, Index: int64(piece)}
}

// tell needs Store.mu.
func (src *source) tell(e event) {
	e.source = src
	src.pull.events = append(src.pull.events, e)
	select {
	case src.pull.wake <- struct{}{}:
	default:
	}
}

func (p *pass) run(ctx context.Context) (progress bool, err error) {
	s := p.store
	s.mu.Lock()
	p.fresh = slices.DeleteFunc(slices.Clone(p.pieces), p.replica.has)
	s.mu.Unlock()
	missing := len(p.fresh)
	watch := time.NewTicker(watchTick)
	defer watch.Stop()
	for p.request(); p.flying > 0 && ctx.Err() == nil; p.request() {
		select {
		case <-ctx.Done():
		case <-watch.C:
			p.digest()
			p.watch()
		case <-p.wake:
			p.digest()
		}
	}
	for _, src := range p.sources {
		p.drop(src, nil)
	}
	if p.gained < missing {
		err = cmp.Or(p.setback, errNowhere)
	}
	return p.gained > 0, err
}

// request waits until a quarter of the window is free, so that one message covers many pieces.
func (p *pass) request() {
	if p.flying > window*3/4 && p.again.Len() == 0 {
		return
	}
	s, r := p.store, p.replica
	wants := map[*source][]wanted{}
	for p.flying < window && p.again.Len()+len(p.fresh) > 0 {
		var piece int
		if p.again.Len() > 0 {
			piece = p.again.Pop()
		} else {
			piece, p.fresh = p.fresh[0], p.fresh[1:]
		}
		base := p.baseOf(piece)
		if p.unchanged(piece, base) {
			if copy(r.pieces[piece].memory, p.base.pieces[base].memory); p.sound(piece) {
				p.gain(piece)
				continue
			}
			base = noPiece
		}
		if src := p.nextSource(piece); src != nil {
			src.awaited[piece], wants[src] = true, append(wants[src], wanted{piece, base})
			p.flying++
			s.network.Expect(src.node, src.key(piece), r.pieces[piece].memory)
		}
	}
	for src, pieces := range wants {
		p.want(src, pieces)
		src.heard = awake.Now()
		s.mu.Lock()
		p.asking = src.node
		s.mu.Unlock()
	}
}

func (p *pass) want(src *source, pieces []wanted) {
	p.store.tell(src.node, message{kind: kindWant, transfer: src.transfer, version: p.replica.ID, base: p.baseID(), patient: slices.Contains(p.ahead, src.node), pieces: pieces})
}

func (p *pass) nextSource(piece int) *source {
	publisher := p.replica.layout.publisher(piece)
	for {
		var node string
		switch n := p.tried[piece] - len(p.ahead); {
		case n < 0:
			node = p.ahead[p.tried[piece]]
		case n == 0:
			node = publisher
		case n <= len(p.holders):
			node = p.holders[n-1].Node
		default:
			return nil
		}
		p.tried[piece]++
		if src := p.source(node); src != nil {
			return src
		}
	}
}

// source returns nil for a node that is not to be asked.
func (p *pass) source(node string) *source {
	if node == p.store.config.Node {
		return nil
	}
	if p.sources[node] == nil {
		p.sources[node] = p.newSource(node)
	}
	if p.sources[node].failed {
		return nil
	}
	return p.sources[node]
}

func (p *pass) newSource(node string) *source {
	s := p.store
	src := &source{pull: p.pull, node: node, awaited: map[int]bool{}, failed: s.network.Unreachable(node) != nil}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.transfers++; !src.failed {
		src.transfer, s.sources[s.transfers] = s.transfers, src
	}
	return src
}

func (p *pass) digest() {
	p.store.mu.Lock()
	events := p.events
	p.events = nil
	p.store.mu.Unlock()
	for _, e := range events {
		switch src := e.source; {
		case src.failed:
		case e.down != nil:
			p.drop(src, e.down)
		case e.lacks != nil:
			for _, piece := range e.lacks {
				p.retry(src, piece)
			}
		case !src.awaited[e.landed]:
		case p.restore(src, e.landed):
			delete(src.awaited, e.landed)
			src.heard = awake.Now()
			p.flying--
			p.gain(e.landed)
		default:
			p.bases = nil // the fault may be in either node's base
			p.drop(src, errCorrupt)
		}
	}
}

// restore verifies what has landed. The source sends the piece or, if it has the base too, the XOR of the two: the hash tells which.
func (p *pass) restore(src *source, piece int) bool {
	p.store.network.Revoke(src.node, src.key(piece)) // it may have been asked for again since it landed
	if p.sound(piece) {
		return true
	}
	base, memory := p.baseOf(piece), p.replica.pieces[piece].memory
	return base != noPiece && subtle.XORBytes(memory, memory, p.base.pieces[base].memory) > 0 && p.sound(piece)
}

func (p *pass) sound(piece int) bool {
	return xxh3.Hash128(p.replica.pieces[piece].memory).Bytes() == p.replica.layout.hash(piece)
}

func (p *pass) gain(piece int) {
	s := p.store
	p.gained++
	delete(p.tried, piece)
	s.mu.Lock()
	defer s.mu.Unlock()
	p.replica.gain(piece)
	s.serveParked(p.replica, []int{piece})
}

func (p *pass) retry(src *source, piece int) {
	if src.awaited[piece] {
		p.store.network.Revoke(src.node, src.key(piece))
		delete(src.awaited, piece)
		p.flying--
		p.again.Push(piece)
	}
}

func (p *pass) watch() {
	for _, src := range p.sources {
		if len(src.awaited) == 0 {
			continue
		}
		if err := p.store.network.Unreachable(src.node); err != nil {
			p.drop(src, err)
		} else if awake.Since(src.heard) > stallLimit {
			p.drop(src, errStalled)
		}
	}
}

// drop asks a source for nothing more in this pass.
func (p *pass) drop(src *source, cause error) {
	if src.failed {
		return
	}
	if src.failed = true; cause != nil {
		p.setback = &setback{src.node, cause}
	}
	for _, piece := range slices.Sorted(maps.Keys(src.awaited)) {
		p.retry(src, piece)
	}
	s := p.store
	s.tell(src.node, message{kind: kindStop, transfer: src.transfer})
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sources, src.transfer)
}

// Landed says that an expected chunk is whole in its memory.
func (s *Store) Landed(key stripe.Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if src := s.sources[key.Flow]; src != nil {
		src.tell(event{landed: int(key.Index)})
	}
}
