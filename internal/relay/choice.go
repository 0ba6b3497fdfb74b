package relay

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// Striped is how many relays carry a bundle at once, besides one that is on trial.
	Striped = 3

	// Members are asked in rounds. The pause between rounds doubles, so a peer that is gone costs a handful of asks in all.
	minRoundPause = 500 * time.Millisecond
	maxRoundPause = 30 * time.Second

	// provenPause is how soon a relay that has worked is asked again, so that a relayed peer's restart is noticed at once.
	// It doubles after every provenTries answers in vain, and at once if the relay itself does not answer.
	provenPause = 250 * time.Millisecond
	provenTries = 16
	// maxProvenPause holds while no relay works, so that one which returns late in the grace is still found within it.
	maxProvenPause = 2 * time.Second

	// enoughRounds is how many must fail before the peer counts as having no relay. The search goes on even so.
	enoughRounds = 3

	// A relay on trial is judged once it has carried data for trialTime, and replaces the slowest
	// if that adds worthwhileGain to the speed of them all.
	trialTime      = 2 * time.Second
	worthwhileGain = 0.1

	// The pause between trials doubles between these bounds.
	minTrialPause = time.Second
	maxTrialPause = 2 * time.Minute
)

// Outcome is what came of asking a member to reach the peer.
type Outcome uint8

// The outcomes.
const (
	Reached     Outcome = iota
	NotReached          // the member answered, and cannot reach the peer either
	Unavailable         // the member did not answer, or does not relay
)

// Need is why a node wants relays to a peer.
type Need uint8

// The needs, by how hard the search is.
const (
	// Faster means that relays work, and bulk data could use better ones.
	Faster Need = iota
	// Unlikely means that the peer's host answers, so the fault is probably its daemon's and no relay will help.
	Unlikely
	// Lost means that a path has gone silent. Either it is cut, and almost any member will do, or the peer's host is down.
	Lost
	// NeverReached means that no path has ever worked, and perhaps only a few members can help.
	NeverReached
)

// Choice decides which members relay to one peer. The zero value is ready for use. A member's states are:
//
//	idle ── Ask ──▶ asked ── Reached ──▶ inUse
//	  ▲               │ any other outcome  │ Failed, or the slowest after a trial
//	  └───────────────┴────────────────────┘
type Choice struct {
	candidates map[string]*candidate
	newest     *candidate // the last to be put in use

	rounds int // since a relay last worked
	picks  int
	search backoff
	trials backoff
	// exhausted says that the last round left no member unasked.
	exhausted bool
}

type state uint8

const (
	idle state = iota
	asked
	inUse
)

type candidate struct {
	state    state
	asked    time.Time
	proven   bool // it has reached the peer at some time
	failures int  // since then
	ruledOut bool
	rtt      time.Duration

	rate      float64 // in bytes a second, or 0
	firstRate time.Time
	seasoned  bool // it has been measured for trialTime
}

// backoff is a pause that doubles.
type backoff struct {
	pause time.Duration
	until time.Time
}

func (b *backoff) start(now time.Time, least, most time.Duration) {
	b.pause = min(max(2*b.pause, least), most)
	b.until = now.Add(b.pause)
}

// Ask returns the members to ask now. Each must get an Answer. It calls rank, which lists them best first, only if a round is due.
func (c *Choice) Ask(now time.Time, need Need, rank func() []string) []string {
	if need == Faster {
		return c.askForMore(now, rank)
	}

	names := c.askProven(now, maxProvenPause)
	if now.Before(c.search.until) || c.count(asked) >= 2*Striped {
		return names
	}
	size := 1
	if need == NeverReached || need == Lost && c.rounds == 0 {
		size = Striped
	}
	c.rounds++
	c.search.start(now, minRoundPause, maxRoundPause)
	return append(names, c.pick(now, size, rank())...)
}

// askProven returns the relays that have worked before, and whose pause is over.
func (c *Choice) askProven(now time.Time, maxPause time.Duration) (names []string) {
	for _, name := range slices.Sorted(maps.Keys(c.candidates)) {
		m := c.candidates[name]
		pause := min(provenPause<<min(m.failures/provenTries, 8), maxPause)
		if m.proven && m.state == idle && now.Sub(m.asked) >= pause && len(names) < Striped {
			m.state, m.asked = asked, now
			names = append(names, name)
		}
	}
	return names
}

// askForMore fills the stripe, and then tries one more member at a time.
func (c *Choice) askForMore(now time.Time, rank func() []string) (names []string) {
	room := Striped - c.count(inUse)
	if room > 0 {
		names = c.askProven(now, maxRoundPause)
	}
	if now.Before(c.trials.until) || room < 0 || c.count(asked) > 0 {
		return names
	}
	c.trials.start(now, minTrialPause, maxTrialPause)
	return c.pick(now, max(1, room), rank())
}

// pick takes turns between the member that has waited longest and the likeliest.
// So the search moves on through the cluster, and yet returns to a good member that failed once.
func (c *Choice) pick(now time.Time, size int, ranked []string) (names []string) {
	free := slices.DeleteFunc(ranked, func(name string) bool { return c.lookUp(name).state != idle })
	for len(names) < size && len(free) > 0 {
		name := free[0]
		if c.picks%Striped != 0 {
			name = slices.MinFunc(free, func(a, b string) int { return c.lookUp(a).asked.Compare(c.lookUp(b).asked) })
		}
		c.picks++

		m := c.candidate(name)
		m.state, m.asked = asked, now
		names = append(names, name)
		free = slices.DeleteFunc(free, func(other string) bool { return other == name })
	}
	c.exhausted = !slices.ContainsFunc(free, func(name string) bool { return c.lookUp(name).asked.IsZero() })
	return names
}

// lookUp returns the zero value for a member that has never been asked.
func (c *Choice) lookUp(name string) candidate {
	m := c.candidates[name]
	if m == nil {
		return candidate{}
	}
	return *m
}

func (c *Choice) candidate(name string) *candidate {
	if c.candidates == nil {
		c.candidates = map[string]*candidate{}
	}
	if c.candidates[name] == nil {
		c.candidates[name] = &candidate{}
	}
	return c.candidates[name]
}

func (c *Choice) count(s state) (count int) {
	for _, m := range c.candidates {
		if m.state == s {
			count++
		}
	}
	return count
}

// Answer takes the outcome of an ask and, if the peer was reached, the round trip through that member.
func (c *Choice) Answer(name string, outcome Outcome, rtt time.Duration) {
	m := c.candidate(name)
	if m.state == inUse {
		return // it was adopted meanwhile
	}
	m.state, m.ruledOut = idle, false
	switch outcome {
	case Reached:
		c.Adopt(name, rtt)
	case NotReached:
		m.failures++
	case Unavailable:
		m.failures += provenTries
	}
}

// Adopt takes a member that is known to reach the peer, and reports whether that has put it in use.
func (c *Choice) Adopt(name string, rtt time.Duration) bool {
	m := c.candidate(name)
	if m.state == inUse || c.count(inUse) > Striped {
		return false
	}
	*m = candidate{state: inUse, asked: m.asked, proven: true, rtt: rtt}
	c.newest = m

	// The next search starts afresh, but not at once, in case this relay fails as soon as it is used.
	c.rounds, c.search = 0, backoff{until: m.asked.Add(minRoundPause)}
	return true
}

// Failed says that a relay no longer carries links to the peer.
func (c *Choice) Failed(name string) {
	if c.lookUp(name).state == inUse {
		c.candidates[name].state = idle
		c.trials = backoff{}
	}
}

// Measured takes a relay's speed in bytes a second, while it carries bulk data.
// It reports whether that has ended a trial, and so changed which relays are in use.
func (c *Choice) Measured(now time.Time, name string, rate float64) bool {
	m := c.candidates[name]
	if m == nil || m.state != inUse || rate == 0 {
		return false
	}
	if m.rate == 0 {
		m.firstRate = now
	}
	m.rate, m.seasoned = rate, now.Sub(m.firstRate) >= trialTime

	if c.count(inUse) <= Striped || !c.newest.seasoned {
		return false
	}
	c.endTrial(now)
	return true
}

// endTrial drops the slowest of more relays than the stripe has room for. The newest must be clearly faster to stay.
func (c *Choice) endTrial(now time.Time) {
	var used []*candidate
	var total float64
	for _, name := range c.InUse() {
		used = append(used, c.candidates[name])
		total += c.candidates[name].rate
	}

	newest := c.newest
	loser := slices.MinFunc(used, func(a, b *candidate) int { return cmp.Compare(a.rate, b.rate) })
	if newest.rate-loser.rate < (total-newest.rate)*worthwhileGain {
		loser = newest
	}
	loser.state = idle
	if loser != newest {
		c.trials.pause = 0 // there may be more to gain
	}
	c.trials.until = now.Add(c.trials.pause)
}

// InUse lists the relays that should carry links, the one with the shortest round trip first.
func (c *Choice) InUse() (names []string) {
	for name, m := range c.candidates {
		if m.state == inUse {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, func(a, b string) int {
		return cmp.Or(cmp.Compare(c.candidates[a].rtt, c.candidates[b].rtt), cmp.Compare(a, b))
	})
	return names
}

// Searching reports whether no relay is in use, and some member has yet to answer.
func (c *Choice) Searching() bool { return c.count(inUse) == 0 && c.count(asked) > 0 }

// RuleOut follows an Answer which shows that the member will not do later either. Any other failure may pass.
func (c *Choice) RuleOut(name string) { c.candidate(name).ruledOut = true }

// RuledOut reports whether the member's last answer was such a one.
func (c *Choice) RuledOut(name string) bool { return c.lookUp(name).ruledOut }

// Renew starts the search afresh, at most minRoundPause after its last round.
func (c *Choice) Renew() {
	if c.search.pause > 0 {
		lastRound := c.search.until.Add(-c.search.pause)
		c.search = backoff{until: lastRound.Add(minRoundPause)}
	}
	c.rounds, c.exhausted = 0, false
}

// Hopeless reports whether every member, or enough of the likeliest, have been asked and ruled out.
func (c *Choice) Hopeless(now time.Time) bool {
	for _, m := range c.candidates {
		inDoubt := !m.ruledOut && now.Sub(m.asked) < absentMemory
		if m.state != idle || inDoubt {
			return false
		}
	}
	return c.exhausted || c.rounds > enoughRounds
}
