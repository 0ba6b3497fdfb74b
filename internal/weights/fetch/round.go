package fetch

import (
	"errors"
	"fmt"
	"time"

	"p2pd/internal/fifo"
	"p2pd/internal/proto"
)

const (
	// WatchInterval is how often a round that waits must be stepped, to notice sources that have gone silent.
	WatchInterval = 250 * time.Millisecond
	// stallLimit is how long a source that owes pieces may be silent.
	stallLimit = 10 * time.Second
	// keepaliveInterval is how often a round tells the nodes that wait on it that it is still at work. So when a node
	// freezes, those that wait on it give it up, and those further down the chain keep their sources.
	keepaliveInterval = 2 * time.Second
	// waitLimit is how long a source may send keepalives and no piece. It breaks a chain that has become a ring.
	waitLimit = 3 * stallLimit
)

// ErrNowhere ends a round in which every node that was asked for something said that it does not have it.
var ErrNowhere = errors.New("no node has a complete copy any more")

var (
	errStalled = errors.New("it has stopped sending")
	errCorrupt = errors.New("a piece that it sent does not match its hash")
)

// State is what a round needs next.
type State uint8

const (
	// Busy means that it has more to do at once.
	Busy State = iota
	// Waiting means that it should be stepped when it wakes its driver, or after WatchInterval.
	Waiting
	// Ended means that every piece is held, or has been asked of every node.
	Ended
)

// Round tries each missing piece at the nodes ahead in the chain, then at its publisher, then at the other holders.
//
//	queued ──▶ awaited from a source ──▶ landed ──▶ held, and passed on to the nodes that wait for it
//	   ▲              │ it lacks it, or fails  │ its hash is wrong
//	   └──────────────┴────────────────────────┘
//
// A source that fails is asked for nothing more in this round. A piece that no node is left to ask for stays missing.
// If some of those nodes are in another site, the order is that of crossing.go.
type Round struct {
	fetch                   *Fetch
	sources                 Sources
	nearHolders, farHolders []string
	wake                    func()

	// The replica's owner guards the rest.
	queued    queue
	crossing  *crossing   // nil if no source is abroad
	tries     map[int]int // by piece: how many of its candidates are behind it
	landed    fifo.Queue[arrival]
	unchanged fifo.Queue[arrival]
	awaited   int // pieces, over all sources

	byRole        map[role]*source
	opened        []*source // in a fixed order, which a map lacks
	lastWatch     time.Time
	lastKeepalive time.Time
	lastAsked     string

	missing, gained int
	failure         error // of the last source that failed
}

// NewRound returns a round, which must be closed. wake is called when it should be stepped, and must not wait.
func (f *Fetch) NewRound(sources Sources, wake func()) *Round {
	r := &Round{fetch: f, sources: sources, wake: wake, tries: map[int]int{}, byRole: map[role]*source{}}
	var needed []int
	for _, piece := range f.plan.Pieces {
		switch {
		case f.replica.Has(piece):
			continue
		case f.isUnchanged(piece):
			r.unchanged.Push(arrival{wanted: wanted{piece: piece, counterpart: f.counterpart(piece)}})
		default:
			needed = append(needed, piece)
		}
		r.missing++
	}

	f.rounds++
	if len(sources.Abroad) == 0 {
		r.queued.fresh = needed
	} else {
		r.crossing = newCrossing(needed, f.replica.node.limits)
		r.nearHolders, r.farHolders = sources.holders(false), sources.holders(true)
	}
	return r
}

// Step asks for what the windows allow, and checks one piece.
func (r *Round) Step(now time.Time) State {
	next, state := r.advance(now)
	if state != Busy {
		return state
	}
	intact := r.fetch.check(next)
	r.conclude(next, intact)
	return Busy
}

// advance returns Busy with the piece that is to be checked.
func (r *Round) advance(now time.Time) (arrival, State) {
	owner := r.fetch.replica.owner
	owner.Lock()
	defer owner.Unlock()
	r.watch(now)
	r.sendKeepalives(now)
	r.ask(now, &r.queued)
	if r.crossing != nil {
		r.ask(now, &r.crossing.imports)
	}

	switch {
	case r.landed.Len() > 0:
		return r.landed.Pop(), Busy
	case r.unchanged.Len() > 0:
		return r.unchanged.Pop(), Busy
	case r.isWaiting():
		return arrival{}, Waiting
	}
	return arrival{}, Ended
}

func (r *Round) isWaiting() bool {
	switch c := r.crossing; {
	case c == nil:
		return r.awaited > 0
	case c.broken:
		return c.backlog > 0
	default:
		return r.awaited > 0 || c.hasUndirected()
	}
}

// watch gives up the sources that owe pieces and are out of reach, or send none.
func (r *Round) watch(now time.Time) {
	if now.Sub(r.lastWatch) < WatchInterval/2 {
		return
	}
	r.lastWatch = now
	for _, s := range r.opened {
		err := s.trouble(now)
		if err != nil {
			s.fail(err)
		}
	}
}

func (r *Round) sendKeepalives(now time.Time) {
	if now.Sub(r.lastKeepalive) < keepaliveInterval {
		return
	}
	r.lastKeepalive = now
	for _, s := range r.fetch.replica.currentSenders() {
		s.keepAlive()
	}
}

// ask stops at the first piece whose source has a full window. Pieces then arrive in about the order in which followers want them.
func (r *Round) ask(now time.Time, q *queue) {
	var asked []*source
	for !q.isEmpty() {
		piece := q.first()
		s, wait := r.sourceFor(piece)
		if s != nil && !s.hasRoom() {
			break
		}
		q.dropFirst()
		if s == nil {
			r.giveUp(piece)
			continue
		}

		if len(s.batch) == 0 {
			asked = append(asked, s)
		}
		s.expect(now, wanted{piece, r.fetch.counterpart(piece), wait})
	}

	for _, s := range asked {
		s.sendBatch()
		r.lastAsked = s.node
	}
}

// sourceFor returns the first of a piece's remaining candidates that may be asked, or nil.
func (r *Round) sourceFor(piece int) (s *source, wait bool) {
	c := r.candidatesFor(piece)
	for ; r.tries[piece] < c.count(); r.tries[piece]++ {
		s = r.source(role{node: c.at(r.tries[piece]), imports: r.isImport(piece)})
		if s.state != failed {
			return s, r.tries[piece] < c.worthWaiting
		}
	}
	return nil, false
}

// role is a node, and what it is asked for. Imports have flows of their own, so that no piece that is parked keeps them out of a window.
type role struct {
	node    string
	imports bool
}

func (r *Round) source(as role) *source {
	s := r.byRole[as]
	if s == nil || s.state == lapsed {
		s = r.newSource(as.node)
		r.byRole[as] = s
	}
	return s
}

func (r *Round) isImport(piece int) bool { return r.crossing != nil && r.crossing.isImport(piece) }

func (r *Round) queueOf(piece int) *queue {
	if r.isImport(piece) {
		return &r.crossing.imports
	}
	return &r.queued
}

// retry queues a piece for its next candidate.
func (r *Round) retry(piece int) {
	r.tries[piece]++
	r.queueOf(piece).retries.Push(piece)
}

// giveUp leaves a piece missing, unless the keeper may know of another source.
func (r *Round) giveUp(piece int) {
	if r.crossing != nil {
		r.redirect(piece)
	}
}

func (r *Round) conclude(a arrival, intact bool) {
	replica := r.fetch.replica
	replica.owner.Lock()
	defer replica.owner.Unlock()

	switch {
	case intact:
		r.hold(a)
	case a.source == nil && r.crossing != nil:
		r.fetch.distrustBase()
		r.crossing.returned = append(r.crossing.returned, a.piece)
	case a.source == nil:
		r.fetch.distrustBase()
		r.queued.retries.Push(a.piece)
	default:
		r.fetch.distrustBase()
		r.retry(a.piece)
		a.source.fail(errCorrupt)
	}
}

func (r *Round) hold(a arrival) {
	r.gained++
	r.fetch.count(a)
	delete(r.tries, a.piece)
	if r.isImport(a.piece) {
		r.crossing.setWindow(a.source.measures, r.fetch.replica.node.limits)
	}
	if r.crossing != nil {
		r.settle(a.piece)
	}

	replica := r.fetch.replica
	replica.pieces[a.piece].held.Store(true)
	for _, s := range replica.currentSenders() {
		s.passOn(a.piece)
	}
}

// LastAsked returns the node that was last asked for pieces, if any. Any goroutine may call it.
func (r *Round) LastAsked() string {
	owner := r.fetch.replica.owner
	owner.Lock()
	defer owner.Unlock()
	return r.lastAsked
}

// Close ends the round's flows, after which no link writes to the replica. It says whether the round has brought
// any piece, and why not all if so.
func (r *Round) Close() (progress bool, err error) {
	owner := r.fetch.replica.owner
	owner.Lock()
	defer owner.Unlock()
	for _, s := range r.opened {
		s.close(lapsed)
	}

	switch {
	case r.gained == r.missing:
		return r.gained > 0, nil
	case r.failure != nil:
		return r.gained > 0, r.failure
	}
	return r.gained > 0, ErrNowhere
}

// SourceError names the node that has failed to deliver. It hides the cause's type, which says nothing of the fetch as a whole.
func SourceError(node string, cause error) error {
	return proto.Blame(proto.AtNode(node), fmt.Errorf("node %q: %s", node, cause.Error()))
}
