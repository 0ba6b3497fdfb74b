package elastic

import (
	"slices"
	"time"
)

const (
	jobName = "job"
	forever = 1000 * time.Hour
)

// worker is a member's process. It runs the loop that a user would, and posts its request again to each new daemon.
type worker struct {
	world   *world
	node    *node
	options Options
	memory  memory
	// work is the longest that it computes for, before and after its collective. One step in failOdds fails at it.
	work     time.Duration
	failOdds int
	timeout  time.Duration

	session *session
	pending requestKind
	posts   int
	ok      bool
	// stalled is when its own code runs again. Its library goes on meanwhile.
	stalled   time.Duration
	leaves    bool // before its next step
	failsOnce bool
	dead      bool

	job                     ID
	step, state             uint64
	round                   Round
	exchange                *exchange // that it waits in
	abandoned, abandonedFor string

	counted, failed, timeouts int
	leftOut                   []string
	timedOutFor               string
	ended                     error
}

// session is a worker's connection to one daemon, and that daemon's mapping of its record.
type session struct {
	*worker
	daemon *daemon
	member *Member
	awaits bool // the daemon has yet to answer the last request
	closed bool
}

func (w *world) spawn(n *node, o Options) *worker {
	o.Name, o.PID = jobName, len(w.workers)
	k := &worker{world: w, node: n, options: o, work: 10 * time.Millisecond, dead: n.gone}
	w.workers = append(w.workers, k)
	w.after(0, k.connect)
	return k
}

func (k *worker) connect() {
	d := k.node.daemon
	if k.dead || d == nil || (k.session != nil && k.session.daemon == d && !k.session.closed) {
		return
	}
	s := &session{worker: k, daemon: d}
	k.session = s
	options := k.options
	if k.world.bug.join != nil {
		k.world.bug.join(&options)
	}
	d.call(func(now time.Time) {
		var err error
		if s.member, err = d.engine.Join(now, options, s, s); err != nil {
			k.world.fail("worker %d cannot join: %v", k.options.PID, err)
		}
	})
	k.post(k.pending)
}

// disconnect ends the session, which to the daemon is the end of the process.
func (k *worker) disconnect() {
	if s := k.session; s != nil && !s.closed {
		s.daemon.call(s.member.Exit)
		s.closed = true
	}
}

func (k *worker) die() {
	k.world.tell("worker %d dies", k.options.PID)
	k.dead = true
	k.disconnect()
}

func (k *worker) post(kind requestKind) {
	w, s := k.world, k.session
	k.pending = kind
	k.posts++
	if k.dead || s.closed || kind == noRequest {
		return
	}
	s.awaits = true
	s.daemon.call(func(now time.Time) {
		switch kind {
		case regroupRequest:
			s.member.Regroup(now, k.step)
		case commitRequest:
			s.member.Commit(now, k.round.Number, k.round.Step, k.ok)
		case leaveRequest:
			s.member.Leave(now)
		}
	})

	if posts := k.posts; k.timeout > 0 && kind != leaveRequest {
		w.after(k.timeout, func() {
			if k.posts == posts && s.awaits && !k.dead && !s.closed && !s.daemon.dead {
				s.timeOut()
			}
		})
	}
}

// timeOut cancels the request, as a client does, and asks again a little later.
func (s *session) timeOut() {
	kind := s.pending
	s.pending = noRequest
	s.timeouts++
	s.timedOutFor = s.member.Why(s.world.now())
	s.world.tell("worker %d times out: %s", s.options.PID, s.timedOutFor)
	if !s.world.bug.noCancel {
		s.daemon.call(s.member.Cancel)
	}
	s.compute(func() { s.post(kind) })
}

// compute runs the worker's own code, and then f.
func (k *worker) compute(f func()) {
	k.world.after(k.world.upTo(k.work), func() {
		switch {
		case k.dead:
		case k.stalled > k.world.elapsed:
			k.world.after(k.stalled-k.world.elapsed, func() { k.compute(f) })
		default:
			f()
		}
	})
}

func (k *worker) nextStep() {
	if k.leaves {
		k.post(leaveRequest)
	} else {
		k.post(regroupRequest)
	}
}

// exchange is a round's collective. It ends well when every member has entered it, and else only when its group is abandoned.
type exchange struct {
	round   Round
	entered []*worker
	state   *uint64 // that the holders have brought
	ok      []int   // the workers that have said so
	counted *bool
}

func (k *worker) enter() {
	w := k.world
	if k.abandoned == k.round.Group {
		k.commit(false)
		return
	}
	x := w.exchange(k.round)
	x.entered = append(x.entered, k)
	k.exchange = x
	if len(x.entered) < len(k.round.Members) {
		k.reportBlocked(x, w.elapsed)
		return
	}

	for _, each := range x.entered {
		if each.exchange == x && !each.dead {
			each.exchange = nil
			each.receive(x)
		}
	}
}

func (k *worker) reportBlocked(x *exchange, since time.Duration) {
	k.world.after(2*maxBeat, func() {
		if s := k.session; k.exchange == x && !k.dead {
			s.daemon.call(func(now time.Time) { s.member.Blocked(now, x.round.Group, k.world.elapsed-since) })
			k.reportBlocked(x, since)
		}
	})
}

func (k *worker) receive(x *exchange) {
	if s := k.session; !k.round.Members[k.round.Rank].Holds {
		k.state, k.step = *x.state, k.round.Step
		s.daemon.call(func(now time.Time) { s.member.Filled(now, k.round.Number) })
	}
	k.compute(func() {
		fails := k.failsOnce || k.world.oneIn(k.failOdds)
		k.failsOnce = false
		k.commit(!fails)
	})
}

func (k *worker) commit(ok bool) {
	k.ok = ok
	if x := k.world.exchange(k.round); ok {
		x.ok = append(x.ok, k.options.PID)
	}
	k.post(commitRequest)
}

// answer has the worker hear something, unless the daemon dies before it has said it.
func (s *session) answer(f func()) {
	if s.closed {
		s.world.fail("worker %d is called after its end", s.options.PID)
	}
	if s.daemon.acts() {
		s.world.after(0, func() {
			if !s.dead && !s.closed && s.session == s {
				f()
			}
		})
	}
}

func (s *session) Joined(info Info) {
	if s.daemon.dead {
		return
	}
	for _, v := range s.daemon.engine.job(info.Job).voters {
		s.world.history.of(info.Job).voters[v.id] = s.daemon
	}
	if info.Founded {
		s.world.checkFounding(s, info.Job)
	}
	s.answer(func() {
		first := s.job == 0
		s.job = info.Job
		if s.round.Number == 0 {
			s.step = info.Step
		}
		if first {
			s.compute(s.nextStep)
		}
	})
}

func (s *session) Regrouped(round Round, err error) {
	s.awaits = false
	s.answer(func() {
		if s.hasFailed(regroupRequest, err) {
			return
		}
		s.world.tell("worker %d begins %+v", s.options.PID, round)
		s.round = round
		s.world.checkRound(s.worker)
		if !round.Members[round.Rank].Holds {
			s.state = s.world.random.Uint64() // as a transfer that broke off would leave it
		}
		s.compute(s.enter)
	})
}

func (s *session) Committed(outcome Outcome, err error) {
	s.awaits = false
	s.answer(func() {
		if s.hasFailed(commitRequest, err) {
			return
		}
		s.world.tell("worker %d hears %+v", s.options.PID, outcome)
		s.world.checkOutcome(s.worker, outcome)
		if outcome.Counted {
			s.counted++
			s.step, s.state = outcome.Step, 31*s.state+s.round.Number
		} else {
			s.failed++
		}
		s.compute(s.nextStep)
	})
}

// hasFailed takes an answer.
func (k *worker) hasFailed(kind requestKind, err error) bool {
	if k.pending != kind {
		k.world.fail("worker %d gets an answer that it did not ask for", k.options.PID)
	}
	k.pending = noRequest
	if err != nil {
		k.world.fail("worker %d: %v", k.options.PID, err)
	}
	return err != nil
}

func (s *session) LeftOut(cause string) {
	s.answer(func() { s.leftOut = append(s.leftOut, cause) })
}

func (s *session) Abandon(group string, why Reason) {
	cause := why.Text
	if cause == "" {
		s.world.fail("a group is abandoned for no reason")
	}
	if s.world.bug.noAbandon {
		return
	}
	s.answer(func() {
		s.abandoned, s.abandonedFor = group, cause
		if s.exchange != nil && s.round.Group == group {
			s.exchange = nil
			s.compute(func() { s.commit(false) })
		}
	})
}

func (s *session) Ended(err error) {
	s.awaits = false
	s.answer(func() {
		s.world.tell("worker %d ends: %v", s.options.PID, err)
		s.ended, s.dead, s.closed = err, true, true
		s.world.checkEnd(s.worker)
	})
}

func (s *session) ReadAt(p []byte, offset int64) (int, error) { return s.memory.ReadAt(p, offset) }

func (s *session) WriteAt(p []byte, offset int64) (int, error) {
	w := s.world
	switch {
	case s.closed:
		w.fail("the record of worker %d is written after its end", s.options.PID)
	case s.daemon.dead:
	case !s.daemon.acts():
		if w.bug.tearsBothSlots {
			s.memory = memory{}
		}
		w.tell("the record of worker %d is torn", s.options.PID)
		s.memory.put(p[:w.random.IntN(len(p)+1)], offset)
	case w.bug.write != nil:
		w.bug.write(s, slices.Clone(p), offset)
	default:
		s.memory.put(p, offset)
	}
	return len(p), nil
}
