package fetch

import (
	"errors"
	"fmt"
	"time"

	"p2pd/internal/fifo"
)

const (
	// WatchInterval is how often a round that waits must be stepped, to notice sources that have gone silent.
	WatchInterval = 250 * time.Millisecond
	// stallLimit is how long a node that answers may send no piece. It also breaks a chain that has become a ring.
	stallLimit = 10 * time.Second
)

// ErrNowhere ends a round in which every node that was asked for something said that it does not have it.
var ErrNowhere = errors.New("no node holds all of it any more")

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
type Round struct {
	fetch          *Fetch
	ahead, holders []string
	wake           func()

	// The replica's owner guards the rest.
	fresh     []int           // queued, and not yet asked for
	retries   fifo.Queue[int] // queued again. These go first, since followers may be waiting for them
	tries     map[int]int     // by piece: how many of its candidates are behind it
	landed    fifo.Queue[arrival]
	unchanged fifo.Queue[arrival]
	awaited   int // pieces, over all sources

	sources   map[string]*source // by node
	opened    []*source          // in a fixed order, which a map lacks
	lastWatch time.Time
	lastAsked string

	missing, gained int
	failure         error // of the last source that failed
}

// NewRound returns a round, which must be closed. wake is called when it should be stepped, and must not wait.
func (f *Fetch) NewRound(ahead, holders []string, wake func()) *Round {
	r := &Round{fetch: f, ahead: ahead, holders: holders, wake: wake, tries: map[int]int{}, sources: map[string]*source{}}
	for _, piece := range f.plan.Pieces {
		switch {
		case f.replica.Has(piece):
			continue
		case f.isUnchanged(piece):
			r.unchanged.Push(arrival{wanted: wanted{piece, f.counterpart(piece)}})
		default:
			r.fresh = append(r.fresh, piece)
		}
		r.missing++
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
	r.ask(now)

	switch {
	case r.landed.Len() > 0:
		return r.landed.Pop(), Busy
	case r.unchanged.Len() > 0:
		return r.unchanged.Pop(), Busy
	case r.awaited > 0:
		return arrival{}, Waiting
	}
	return arrival{}, Ended
}

// watch gives up the sources that owe pieces and are out of reach, or send none.
func (r *Round) watch(now time.Time) {
	if now.Sub(r.lastWatch) < WatchInterval/2 {
		return
	}
	r.lastWatch = now
	for _, s := range r.opened {
		if err := s.trouble(now); err != nil {
			s.fail(err)
		}
	}
}

// ask stops at the first piece whose source has a full window. Pieces then arrive in about the order in which followers want them.
func (r *Round) ask(now time.Time) {
	var asked []*source
	for r.retries.Len() > 0 || len(r.fresh) > 0 {
		piece := r.firstQueued()
		s := r.sourceFor(piece)
		if s != nil && !s.hasRoom() {
			break
		}
		r.dequeue()
		if s == nil {
			continue
		}

		if len(s.batch) == 0 {
			asked = append(asked, s)
		}
		s.expect(now, wanted{piece, r.fetch.counterpart(piece)})
	}

	for _, s := range asked {
		s.sendBatch()
		r.lastAsked = s.node
	}
}

func (r *Round) firstQueued() int {
	if r.retries.Len() > 0 {
		return *r.retries.At(0)
	}
	return r.fresh[0]
}

func (r *Round) dequeue() {
	if r.retries.Len() > 0 {
		r.retries.Pop()
	} else {
		r.fresh = r.fresh[1:]
	}
}

// sourceFor returns the first of a piece's remaining candidates that may be asked, or nil.
func (r *Round) sourceFor(piece int) *source {
	for r.tries[piece] <= len(r.ahead)+len(r.holders) {
		s := r.source(r.candidate(piece))
		if s.state != failed {
			return s
		}
		r.tries[piece]++
	}
	return nil
}

func (r *Round) candidate(piece int) string {
	tries := r.tries[piece]
	switch {
	case tries < len(r.ahead):
		return r.ahead[tries]
	case tries == len(r.ahead):
		return r.fetch.plan.Publisher(piece)
	}
	return r.holders[tries-len(r.ahead)-1]
}

func (r *Round) source(node string) *source {
	s := r.sources[node]
	if s == nil || s.state == lapsed {
		s = r.newSource(node)
		r.sources[node] = s
	}
	return s
}

// retry queues a piece for its next candidate.
func (r *Round) retry(piece int) {
	r.tries[piece]++
	r.retries.Push(piece)
}

func (r *Round) conclude(a arrival, intact bool) {
	replica := r.fetch.replica
	replica.owner.Lock()
	defer replica.owner.Unlock()

	switch {
	case intact:
		r.gained++
		delete(r.tries, a.piece)
		replica.pieces[a.piece].held.Store(true)
		for _, s := range replica.currentSenders() {
			s.passOn(a.piece)
		}
	case a.source == nil:
		r.fetch.distrustBase()
		r.retries.Push(a.piece)
	default:
		r.fetch.distrustBase()
		r.retry(a.piece)
		a.source.fail(errCorrupt)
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
	return fmt.Errorf("node %q: %s", node, cause.Error())
}
