package elastic

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"p2pd/internal/proto"
)

const (
	// surveyInterval is how often a job's leader asks the cluster for rivals, and surveyDelay how soon after a node has come.
	surveyInterval = time.Minute
	surveyDelay    = 2 * time.Second
	// rivalMemory is how long a rival is reported after it was last seen.
	rivalMemory = 2*surveyInterval + surveyDelay
	// askBeats is how often a search asks again those that have answered.
	askBeats = 4
)

// search is a member's quest for its job. It asks every node of the cluster.
//
// Two members that would both found the job learn of each other from the question or from its answer, whichever comes first,
// and the one with the higher id waits.
type search struct {
	member *Member
	id     ID
	beat   time.Duration
	since  time.Time

	nextBeat time.Time
	beats    int
	answers  map[string]*answer
}

// answer is the last that a node has said to a search.
type answer struct {
	at time.Time
	// complete is false if the node has only asked a question of its own.
	complete bool
	creator  ID
	jobs     []sighting
	indirect indirectInfo
}

func (m *Member) startSearch(now time.Time) error {
	e := m.engine
	if len(e.searches) == maxSearches {
		return fmt.Errorf("%w: %d members on this node are looking for their jobs already", ErrRefused, maxSearches)
	}
	s := &search{member: m, id: e.newID(), beat: beatFor(m.wanted.grace), since: now, answers: map[string]*answer{}}
	m.search, m.job = s, nil
	e.searches = append(e.searches, s)

	// The first question waits for a Tick, since this may be called while a job goes through its members.
	s.nextBeat = now
	e.wakeBy(now)
	return nil
}

// searchAgain takes a member that has never had a step away from a job that has died.
func (m *Member) searchAgain(now time.Time) {
	m.retire(now, leaving)
	if err := m.startSearch(now); err != nil {
		m.end(err)
	}
}

func (m *Member) stopSearch() {
	e := m.engine
	e.searches = slices.DeleteFunc(e.searches, func(s *search) bool { return s == m.search })
	m.search = nil
}

func (s *search) tick(now time.Time) {
	m := s.member
	if m.search != s {
		return
	}
	if !now.Before(s.nextBeat) {
		s.nextBeat = now.Add(s.beat)
		maps.DeleteFunc(s.answers, func(_ string, a *answer) bool { return now.Sub(a.at) > m.wanted.grace+askBeats*s.beat })
		s.ask(s.beats%askBeats == 0)
		s.beats++
		s.conclude(now)
	}

	if m.search == s {
		m.engine.wakeBy(s.nextBeat)
	}
}

func (s *search) question() *seek {
	return &seek{name: s.member.wanted.name, seeker: s.id, create: s.member.options.Create}
}

// ask asks every other node, or those that have not answered.
func (s *search) ask(all bool) {
	e := s.member.engine
	encoded := encode(0, s.question())
	for _, node := range e.nodes {
		if all || !s.hasAnswered(node) {
			e.config.Network.Send(node, encoded)
		}
	}
}

func (s *search) hasAnswered(node string) bool {
	a := s.answers[node]
	return a != nil && a.complete
}

func (s *search) note(now time.Time, node string, m *offer) {
	s.answers[node] = &answer{at: now, complete: true, creator: m.creator, jobs: m.jobs, indirect: m.indirect}
}

// answerSeek answers a member's question, or that of a job, and notes what the question gives away.
func (e *Engine) answerSeek(now time.Time, from string, asker ID, m *seek) *offer {
	if from != e.config.Node {
		e.noteQuestion(now, from, m)
	}
	reply := &offer{name: m.name, seeker: m.seeker, indirect: e.indirect[m.name].at(now)}
	for _, s := range e.searches {
		if s.member.wanted.name != m.name {
			continue
		}
		if s.member.options.Create && (reply.creator == 0 || s.id < reply.creator) {
			reply.creator = s.id
		}
		if from != e.config.Node {
			s.overhear(now, from, m)
		}
	}

	for _, j := range e.jobs {
		if j.roster.name != m.name {
			continue
		}
		live := j.isLive()
		if (live || j.roster.job == asker) && len(reply.jobs) < maxRivals {
			reply.jobs = append(reply.jobs, sighting{live: live, majority: j.majority, roster: j.roster})
		}
		if live && m.live && j.roster.job != asker {
			j.noteRival(now, asker, from)
		}
	}
	return reply
}

// overhear takes another's question for the same name.
func (s *search) overhear(now time.Time, from string, m *seek) {
	switch {
	case m.live:
		// A job that has just been founded asks at once, so nobody need poll for it.
		s.member.engine.send(from, 0, s.question())
	case m.create && m.seeker < s.id:
		a := s.answers[from]
		if a == nil {
			a = &answer{}
			s.answers[from] = a
		}
		a.at, a.creator = now, m.seeker
	}
}

// offered takes the answer to a member's question, or to that of a job.
func (e *Engine) offered(now time.Time, from string, asker ID, m *offer) {
	if j := e.job(asker); j != nil {
		j.surveyed(now, from, m)
		return
	}
	for _, s := range e.searches {
		if s.id == m.seeker {
			// An answer that only repeats that there is no job can wait for the next beat.
			news := len(m.jobs) > 0 || !s.hasAnswered(from)
			s.note(now, from, m)
			if news {
				s.conclude(now)
			}
			return
		}
	}
}

// found is a live job, and the first node that told of it.
type found struct {
	sighting
	node string
}

// liveJobs merges the answers.
func (s *search) liveJobs() (jobs []found) {
	for _, node := range slices.Sorted(maps.Keys(s.answers)) {
		for _, seen := range s.answers[node].jobs {
			if !seen.live || seen.roster.name != s.member.wanted.name {
				continue
			}
			i := slices.IndexFunc(jobs, func(f found) bool { return f.roster.job == seen.roster.job })
			if i < 0 {
				jobs = append(jobs, found{seen, node})
				continue
			}
			jobs[i].majority = jobs[i].majority || seen.majority
			if seen.roster.number > jobs[i].roster.number {
				jobs[i].roster = seen.roster
			}
		}
	}
	return jobs
}

func (s *search) unanswered() []string {
	return slices.DeleteFunc(slices.Clone(s.member.engine.nodes), s.hasAnswered)
}

// yields reports whether another member has the better right to found the job.
func (s *search) yields() bool {
	for _, a := range s.answers {
		if a.creator != 0 && a.creator < s.id {
			return true
		}
		if a.indirect.creator < s.id && s.isOutOfReach(a.indirect.creatorOn) {
			return true
		}
	}
	return false
}

// conclude joins or founds the job, if the answers allow that.
func (s *search) conclude(now time.Time) {
	m, e := s.member, s.member.engine
	waited := now.Sub(s.since)
	allAnswered := len(s.answers) >= len(e.nodes) && len(s.unanswered()) == 0
	if !allAnswered && waited < 2*s.beat {
		return
	}
	s.note(now, e.config.Node, e.answerSeek(now, e.config.Node, 0, s.question()))

	if jobs := s.liveJobs(); len(jobs) > 0 {
		s.join(now, jobs)
		return
	}
	// A node that has not answered within the grace is out of reach.
	sure := (allAnswered && e.met) || waited >= m.wanted.grace
	if m.options.Create && sure && !s.yields() && s.liveOutOfReach() == "" {
		s.found(now)
	}
}

func (s *search) join(now time.Time, jobs []found) {
	m := s.member
	first := jobs[0]
	jobs = slices.DeleteFunc(jobs, func(f found) bool { return f.roster.token != m.wanted.token })
	if len(jobs) == 0 {
		err := fmt.Errorf("%w: job %q, which %s knows, has another token", ErrRefused, m.wanted.name, first.node)
		s.fail(proto.Blame(proto.AtNode(first.node), err))
		return
	}

	// A job with no majority can admit nobody. It will recover or die.
	jobs = slices.DeleteFunc(jobs, func(f found) bool { return !f.majority })
	switch len(jobs) {
	case 0:
	case 1:
		s.attach(now, jobs[0].roster, ledger{id: s.id, phase: idle})
	default:
		s.fail(fmt.Errorf("%w: %s, and they cannot merge: stop all but one", ErrRefused, describeJobs(m.wanted.name, jobs)))
	}
}

func (s *search) found(now time.Time) {
	m, e := s.member, s.member.engine
	r := &roster{jobSettings: m.wanted, number: 1, epoch: 1, step: m.options.Step, joins: 1}
	r.job = e.newID()
	r.members = []RosterEntry{{ID: s.id, Node: e.config.Node, PID: m.options.PID, Holds: true, Since: 1}}
	s.attach(now, r, ledger{id: s.id, hasTakenPart: true, since: 1, phase: idle})
	if m.voter != nil {
		m.job.survey(now)
	}
}

func (s *search) attach(now time.Time, r *roster, l ledger) {
	s.member.stopSearch()
	if err := s.member.attach(now, r, l); err != nil {
		s.member.end(err)
	}
}

func (s *search) fail(err error) {
	s.member.stopSearch()
	s.member.end(err)
}

// Rival is another live job of the same name, and a node that knows it.
type Rival struct {
	Job  ID
	Node string
}

type rival struct {
	Rival
	seen time.Time
}

func (j *job) surveySoon(now time.Time) {
	if soon := now.Add(surveyDelay); soon.Before(j.nextSurvey) {
		j.nextSurvey = soon
	}
}

// survey asks the cluster for jobs of this name. A leader looks for rivals.
// A node with no majority looks for the job itself, which may have moved on to nodes that it has never heard of.
func (j *job) survey(now time.Time) {
	j.rivals = slices.DeleteFunc(j.rivals, func(r rival) bool { return now.Sub(r.seen) > rivalMemory })
	astray := !j.majority && j.hasMember()
	due := !now.Before(j.nextSurvey) || (astray && now.Sub(j.lastSurvey) >= j.roster.grace)
	if !j.active || !due {
		return
	}
	j.lastSurvey, j.nextSurvey = now, now.Add(surveyInterval)
	if !astray && !j.leads() {
		return
	}

	e := j.engine
	question := &seek{name: j.roster.name, live: j.isLive()}
	encoded := encode(j.roster.job, question)
	for _, node := range e.nodes {
		e.config.Network.Send(node, encoded)
	}
	j.surveyed(now, j.node, e.answerSeek(now, j.node, j.roster.job, question))
}

func (j *job) surveyed(now time.Time, from string, m *offer) {
	for _, seen := range m.jobs {
		switch {
		case seen.roster.job == j.roster.job:
			j.learn(now, seen.roster)
		case seen.live:
			j.noteRival(now, seen.roster.job, from)
		}
	}
	j.advance(now)
}

func (j *job) noteRival(now time.Time, id ID, node string) {
	i := slices.IndexFunc(j.rivals, func(r rival) bool { return r.Job == id })
	switch {
	case i >= 0:
		j.rivals[i].seen = now
	case len(j.rivals) < maxRivals:
		j.rivals = append(j.rivals, rival{Rival{Job: id, Node: node}, now})
		slices.SortFunc(j.rivals, func(a, b rival) int { return cmp.Compare(a.Job, b.Job) })
		j.news = true
	}
}
