package weights

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"p2pd/internal/awake"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/weights/fetch"
)

const (
	// retryPause is between attempts that have brought nothing.
	retryPause = 200 * time.Millisecond
	// minAttempts allows for a first attempt that counts on the origin alone, and for a holder that was just then changing.
	minAttempts = 3
)

var errOriginIsBack = errors.New("the node that published it has only just come back")

// download is the goroutine that drives a replica's fetch, for all the node's workers.
type download struct {
	store         *Store
	replica, base *replica
	plan          fetch.Plan
	round         atomic.Pointer[fetch.Round] // the latest
	meter         *meter

	cancel context.CancelFunc
	done   chan struct{}
	err    error // Store.mu guards it
}

// startDownload needs s.mu.
func (s *Store) startDownload(r *replica, pieces []int) error {
	if err := s.allocatePieces(r, pieces); err != nil {
		return err
	}

	ctx, cancel := context.WithCancel(s.ctx)
	d := &download{store: s, replica: r, cancel: cancel, done: make(chan struct{})}
	d.plan = fetch.Plan{Pieces: pieces, Publisher: r.layout.publisher}
	d.chooseBase()
	d.meter = d.newMeter()

	running := s.spawn(func() { d.end(d.run(ctx)) })
	if !running {
		return s.ctx.Err()
	}
	r.download = d
	d.use(+1)
	return nil
}

// allocatePieces gives memory to the pieces that a failed download has not left with some. It needs s.mu.
func (s *Store) allocatePieces(r *replica, pieces []int) error {
	var total int64
	for _, i := range pieces {
		if r.pieces.Memory(i) == nil {
			total += int64(r.layout.sizes[i])
		}
	}
	memory, err := s.allocate(&r.allowance, total)
	if err != nil {
		return err
	}

	for _, i := range pieces {
		if r.pieces.Memory(i) == nil {
			size := r.layout.sizes[i]
			r.pieces.SetMemory(i, memory[:size])
			memory = memory[size:]
		}
	}
	return nil
}

// chooseBase takes the newest earlier version of which the node holds most that it needs, or else the one of which it holds the most.
// It needs Store.mu.
func (d *download) chooseBase() {
	most := 0
	for _, other := range d.store.named[d.replica.Key] {
		if other.Number >= d.replica.Number || !other.counts() {
			continue
		}

		counterparts := d.replica.layout.counterparts(other.layout)
		held := 0
		for _, piece := range d.plan.Pieces {
			if other.pieces.Has(counterparts[piece]) {
				held++
			}
		}

		if held > most {
			most = held
			d.base = other
			d.plan.Base = other.pieces
			d.plan.Counterparts = counterparts
		}
		if 2*most > len(d.plan.Pieces) {
			return
		}
	}
}

// use needs Store.mu.
func (d *download) use(change int) {
	d.replica.users += change
	if d.base != nil {
		d.base.users += change
	}
}

func (d *download) wants(piece int) bool {
	_, found := slices.BinarySearch(d.plan.Pieces, piece)
	return found
}

func (d *download) run(ctx context.Context) error {
	s, r := d.store, d.replica
	f := r.pieces.Fetch(d.plan)
	defer f.Close()
	stopMeter := d.startMeter()
	defer stopMeter()
	publishers := r.layout.publishers()
	release := s.reserve(publishers, r.ID, f.Base())
	defer release()

	return s.persist(ctx, r.record, publishers, func(holders []holding) (bool, error) {
		return d.runRound(ctx, f, publishers, holders)
	})
}

func (d *download) runRound(ctx context.Context, f *fetch.Fetch, publishers []string, holders []holding) (progress bool, err error) {
	keeper := chooseKeeper(holders)
	sources, err := d.joinChain(ctx, f, keeper, publishers, holders)
	if err != nil {
		return false, err
	}

	woken := make(chan struct{}, 1)
	round := f.NewRound(sources, func() {
		select {
		case woken <- struct{}{}:
		default:
		}
	})
	d.round.Store(round)

	var questions sync.WaitGroup
	defer questions.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	// Neighbours that claim from different keepers can each be told to wait for the other. So all go back to the origin once they can.
	if len(sources.Abroad) > 0 && keeper != d.replica.Origin {
		questions.Go(func() {
			if d.store.awaitOrigin(ctx, d.replica.record) {
				cancel(errOriginIsBack)
			}
		})
	}
	watch := time.NewTicker(fetch.WatchInterval)
	defer watch.Stop()

	for state := fetch.Busy; state != fetch.Ended && ctx.Err() == nil; {
		state = round.Step(awake.Now())
		if claim, due := round.NextClaim(); due {
			questions.Go(func() { round.Direct(d.claim(ctx, keeper, claim)) })
		}
		if state == fetch.Waiting {
			select {
			case <-woken:
			case <-watch.C:
			case <-ctx.Done():
			}
		}
	}

	progress, err = round.Close()
	if err != nil && errors.Is(context.Cause(ctx), errOriginIsBack) {
		err = errOriginIsBack
	}
	return progress, err
}

// awaitOrigin waits until a version's origin answers, and reports whether it still holds the version.
func (s *Store) awaitOrigin(ctx context.Context, rec record) bool {
	for ; ctx.Err() == nil; sleep(ctx, fetch.WatchInterval) {
		if s.network.Unreachable(rec.Origin) != nil {
			continue
		}
		answer, err := reportTopic.Ask(ctx, s.exchange, rec.Origin, rec.Key)
		if err == nil {
			return slices.ContainsFunc(answer.Holdings, func(h holding) bool { return h.ID == rec.ID })
		}
	}
	return false
}

// joinChain asks the keeper for a place. A round can do without one, unless some of its sources are in another site.
func (d *download) joinChain(ctx context.Context, f *fetch.Fetch, keeper string, publishers []string, holders []holding) (fetch.Sources, error) {
	sources := fetch.Sources{Abroad: map[string]bool{}}
	if keeper == "" {
		return sources, nil
	}
	for _, h := range holders {
		sources.Holders = append(sources.Holders, h.Node)
	}

	self, members := d.store.locate(ctx)
	isNeighbour := neighboursOf(self.Name, members)
	for _, node := range slices.Concat(publishers, sources.Holders) {
		if !isNeighbour(node) {
			sources.Abroad[node] = true
		}
	}
	crosses := len(sources.Abroad) > 0

	q := followQuestion{Version: d.replica.ID, Follower: f.Follower(crosses), location: locationOf(self)}
	ahead, err := followTopic.Ask(ctx, d.store.exchange, keeper, q)
	if err != nil && crosses {
		return sources, fetch.SourceError(keeper, peer.Cause(err))
	}
	sources.Ahead = ahead
	return sources, nil
}

func (d *download) claim(ctx context.Context, keeper string, claim fetch.Claim) (fetch.Answer, error) {
	ctx, cancel := d.store.whileReachable(ctx, keeper)
	defer cancel()
	answer, err := claimTopic.Ask(ctx, d.store.exchange, keeper, claimQuestion{d.replica.ID, claim})
	if err != nil {
		return answer, fetch.SourceError(keeper, cmp.Or(context.Cause(ctx), peer.Cause(err)))
	}
	return answer, nil
}

// reserve has nodes keep a version, and the base if that is not 0, until release is called.
func (s *Store) reserve(nodes []string, version, base uint64) (release func()) {
	reservation := s.fetches.Reserve(nodes, version, base)
	released := make(chan struct{})
	go func() {
		for {
			select {
			case <-released:
				return
			case <-time.After(fetch.RenewalInterval):
				reservation.Renew()
			}
		}
	}()

	return func() {
		close(released)
		reservation.Release()
	}
}

// persist repeats an attempt until it succeeds. The first counts on the origin, and the others on what a survey finds.
// It gives up when nobody has what is missing, or when those who might have been out of reach for the grace period.
func (s *Store) persist(ctx context.Context, rec record, publishers []string, attempt func([]holding) (progress bool, err error)) error {
	f := findings{holdings: []holding{{record: rec, Node: rec.Origin}}}
	fruitless := 0
	lastProgress := awake.Now()
	for {
		progress, err := attempt(f.of(rec.ID))
		fruitless++
		if progress {
			fruitless = 0
			lastProgress = awake.Now()
		}

		_, final := errors.AsType[*proto.Error](err)
		switch {
		case err == nil, final:
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case fruitless >= minAttempts && f.beyondReach(rec.Number) != nil:
			return f.beyondReach(rec.Number)
		case fruitless >= minAttempts && errors.Is(err, fetch.ErrNowhere) && len(f.mayReturn()) == 0:
			err = fmt.Errorf("%w: node %q published it, and has since restarted, stopped or discarded it%s", err, rec.Origin, f.silence())
			return proto.Blame(proto.AtNode(rec.Origin), err)
		case fruitless >= minAttempts && awake.Since(lastProgress) > s.config.Grace:
			culprit := cmp.Or(proto.CulpritOf(err), f.firstSilent())
			return proto.Blame(culprit, fmt.Errorf("nothing has arrived for %v: %w%s", s.config.Grace, err, f.silence()))
		case fruitless > 1:
			sleep(ctx, retryPause)
		}
		f = s.survey(ctx, rec.Key, s.membersAnd(append(f.mayReturn(), publishers...)), nil)
	}
}

func (d *download) end(err error) {
	s, r := d.store, d.replica
	d.cancel()

	s.mu.Lock()
	defer s.mu.Unlock()
	r.download = nil
	d.err = err
	if err == nil {
		r.settled = true
		r.used = awake.Now()
	}
	d.use(-1)
	s.sweep(r.Key)
	close(d.done)
}

// unfinished is the error for a wait that has ended before the download. It says how far that has come.
func (d *download) unfinished() error {
	var arrived, total uint64
	for _, i := range d.plan.Pieces {
		size := uint64(d.replica.layout.sizes[i])
		total += size
		if d.replica.pieces.Has(i) {
			arrived += size
		}
	}

	text := fmt.Sprintf("%s of %s of version %d have arrived", humanize.IBytes(arrived), humanize.IBytes(total), d.replica.Number)
	round := d.round.Load()
	if round == nil || round.LastAsked() == "" {
		return proto.Blame(proto.AtNode(d.replica.Origin), errors.New(text))
	}
	source := round.LastAsked()
	return proto.Blame(proto.AtNode(source), fmt.Errorf("%s, and node %q has been asked for more", text, source))
}
