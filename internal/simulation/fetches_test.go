package simulation

import (
	"errors"
	"slices"
	"time"

	"p2pd/internal/weights/fetch"
)

const (
	// maxFruitlessRounds is where a fetcher gives up. It allows for a stall, a wrong piece, a lost base and a lost claim in a row.
	maxFruitlessRounds = 5
	// freeze is longer than a fetcher waits for a source that sends nothing.
	freeze = 15 * time.Second
)

type fetcherState uint8

const (
	planned fetcherState = iota
	fetching
	succeeded
	gaveUp
	cancelled
)

var fetchOutcomes = map[fetcherState]string{succeeded: "fetch", gaveUp: "fetch of a lost version", cancelled: "cancelled fetch"}

// fetcher stands in for the goroutine that drives a fetch.
type fetcher struct {
	world  *world
	store  *store
	pieces []int
	state  fetcherState

	fetch       *fetch.Fetch
	reservation *fetch.Reservation
	round       *fetch.Round
	ahead       []string // in the chain
	claims      bool
	lastAsked   string
	rounds      int
	fruitless   int
	lastError   error

	stepDue     bool
	frozenUntil time.Time
	losesClaim  bool // its keeper fails it once
}

// planFetches has nodes fetch a version while the other operations run. Unless the run is calm, things go wrong for them.
func (w *world) planFetches(calm bool) {
	if len(w.nodes) < 2 {
		return
	}
	w.addWeights()

	start := w.within(period)
	stagger := 10 * time.Millisecond << w.IntN(4)
	soon := func() time.Duration { return start + w.within(40*time.Millisecond) }
	for _, s := range w.weights.stores {
		if !w.oneIn(5) {
			s.fetcher = w.newFetcher(s)
			w.after(start+w.within(stagger), s.fetcher.start)
		}
		if !calm && w.oneIn(2) {
			w.planStoreFault(s, soon())
		}
	}
}

func (w *world) newFetcher(s *store) *fetcher {
	f := &fetcher{world: w, store: s}
	wantsAll := !w.oneIn(4)
	for i := range w.weights.version {
		if wantsAll || w.oneIn(2) {
			f.pieces = append(f.pieces, i)
		}
	}
	return f
}

func (w *world) planStoreFault(s *store, at time.Duration) {
	piece := w.IntN(len(w.weights.version))
	switch kind := w.IntN(13); {
	case kind < 3:
		w.after(at, func() { s.free(s.version) })
	case kind < 5 && s.base != nil:
		w.after(at, func() { s.free(s.base) })
	case kind < 7 && s.base != nil:
		s.base.rot(piece)
	case kind < 8:
		s.version.rot(piece)
	case kind < 10 && s.fetcher != nil:
		w.after(at, s.fetcher.cancel)
	case kind < 11 && s.fetcher != nil:
		w.after(at, func() { s.fetcher.frozenUntil = w.now.Add(freeze) })
	case kind < 12 && s.fetcher != nil:
		w.after(at, func() { s.fetcher.losesClaim = true })
	default:
		w.abandonReservation(s)
	}
}

// abandonReservation is what a fetcher that dies leaves behind. Only time ends it.
func (w *world) abandonReservation(s *store) {
	s.fetches.Reserve(w.weights.publishers[:1], versionID, baseID)
	for _, at := range []time.Duration{fetch.AbandonedAfter, 2*fetch.AbandonedAfter + time.Second} {
		w.after(at, func() {
			for _, other := range w.weights.stores {
				other.version.Expire(w.now)
			}
		})
	}
	w.seen["abandoned reservation"]++
}

func (f *fetcher) start() {
	if f.state != planned {
		return
	}
	s, all := f.store, &f.world.weights
	plan := fetch.Plan{Pieces: f.pieces, Publisher: func(piece int) string { return all.publishers[piece] }}
	if s.base != nil {
		plan.Base = s.base.Replica
		for i := range all.version {
			plan.Counterparts = append(plan.Counterparts, i)
		}
	}

	f.state = fetching
	f.fetch = s.version.Fetch(plan)
	f.reservation = s.fetches.Reserve(slices.Compact(slices.Clone(all.publishers)), versionID, f.fetch.Base())
	f.startRound()
}

// startRound counts on the publishers at first, and then on every node, as if after a survey.
func (f *fetcher) startRound() {
	if f.state != fetching {
		return
	}
	w := f.world
	sources := fetch.Sources{Abroad: map[string]bool{}}
	if f.rounds > 0 {
		for _, n := range w.nodes {
			sources.Holders = append(sources.Holders, n.name)
		}
	}
	for _, node := range slices.Concat(w.weights.publishers, sources.Holders) {
		if !f.isNeighbour(node) {
			sources.Abroad[node] = true
		}
	}
	f.claims = len(sources.Abroad) > 0
	f.ahead = w.weights.chain.Join(f.fetch.Follower(f.claims), f.isNeighbour)
	sources.Ahead = f.ahead

	f.rounds++
	f.round = f.fetch.NewRound(sources, f.wake)
	f.store.version.writable = true
	f.wake()
	f.watch(f.round)
}

func (f *fetcher) watch(round *fetch.Round) {
	f.world.after(fetch.WatchInterval, func() {
		if f.round == round {
			f.wake()
			f.watch(round)
		}
	})
}

func (f *fetcher) wake() {
	if !f.stepDue {
		f.stepDue = true
		f.world.after(f.world.within(200*time.Microsecond), f.step)
	}
}

func (f *fetcher) step() {
	w := f.world
	if w.now.Before(f.frozenUntil) {
		w.after(f.frozenUntil.Sub(w.now), f.step)
		return
	}
	f.stepDue = false
	if f.round == nil {
		return
	}

	state := f.round.Step(w.now)
	f.claim(f.round)
	switch state {
	case fetch.Busy:
		f.wake()
	case fetch.Ended:
		f.afterRound(f.closeRound())
	case fetch.Waiting:
	}
}

func (f *fetcher) closeRound() (progress bool, err error) {
	round := f.round
	f.round = nil
	f.lastAsked = round.LastAsked()
	progress, err = round.Close()
	f.store.version.writable = false
	return progress, err
}

func (f *fetcher) afterRound(progress bool, err error) {
	f.fruitless++
	if progress {
		f.fruitless = 0
	}
	f.lastError = err
	if err != nil && !errors.Is(err, fetch.ErrNowhere) {
		f.world.seen["round with a failed source"]++
	}

	switch {
	case err == nil:
		f.end(succeeded)
	case f.fruitless == maxFruitlessRounds:
		f.end(gaveUp)
	default:
		f.reservation.Renew()
		f.world.after(f.world.within(20*time.Millisecond), f.startRound)
	}
}

func (f *fetcher) cancel() {
	if f.round != nil {
		_, f.lastError = f.closeRound()
	}
	switch f.state {
	case planned:
		f.state = cancelled
	case fetching:
		f.end(cancelled)
	}
}

func (f *fetcher) end(state fetcherState) {
	f.state = state
	f.reservation.Release()
	f.fetch.Close()
}

// checkFetches holds that each has ended, and has failed only for a piece that no node could give it.
func (w *world) checkFetches(calm bool) {
	for _, s := range w.weights.stores {
		f := s.fetcher
		if f == nil {
			continue
		}
		missing := slices.DeleteFunc(slices.Clone(f.pieces), s.version.Has)

		switch {
		case f.state == planned || f.state == fetching:
			w.violate("the fetch of %s is stuck", s.node.name)
		case calm && (f.state != succeeded || f.rounds > 1):
			w.violate("only links failed, but the fetch of %s took %d rounds: %v", s.node.name, f.rounds, f.lastError)
		case calm && !f.claims && len(f.ahead) > 0 && f.lastAsked != "" && f.lastAsked != f.ahead[0]:
			w.violate("%s follows %s, which did not pass every piece on: it had to ask %s", s.node.name, f.ahead[0], f.lastAsked)
		case f.state == succeeded && len(missing) > 0:
			w.violate("the fetch of %s succeeded without pieces %v", s.node.name, missing)
		case f.state == gaveUp && f.gaveUpTooSoon(missing):
			w.violate("the fetch of %s gave up on pieces %v: %v", s.node.name, missing, f.lastError)
		}
		w.seen[fetchOutcomes[f.state]]++
	}
	if calm && w.weights.crossedAgain != "" {
		w.violate("only links failed, but %s", w.weights.crossedAgain)
	}
	w.checkReplicas()
}

// gaveUpTooSoon allows for a round with claims to end at the first piece that is lost.
func (f *fetcher) gaveUpTooSoon(missing []int) bool {
	toBeHad := slices.DeleteFunc(slices.Clone(missing), func(piece int) bool { return !f.world.wasAlwaysToBeHad(piece) })
	if f.claims {
		return len(toBeHad) == len(missing)
	}
	return len(toBeHad) > 0
}

func (w *world) wasAlwaysToBeHad(piece int) bool {
	return slices.ContainsFunc(w.weights.stores, func(s *store) bool {
		return s.version.initial[piece] && !s.version.freed && !s.version.rotten
	})
}

// fetchCoverage is what some seed must come across.
var fetchCoverage = []string{
	"fetch", "fetch of a lost version", "cancelled fetch", "round with a failed source", "difference", "piece passed on", "abandoned reservation",
}
