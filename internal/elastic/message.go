package elastic

import (
	"errors"
	"fmt"
	"time"

	"p2pd/internal/wire"
)

// A message starts with its kind and the id of its job. docs/wire-protocol.md has the fields.
const (
	kindSeek byte = iota + 1
	kindOffer
	kindReport
	kindPrepare
	kindAccept
	kindVote
	kindDecided
)

// reportHeader is the length of a report up to and with its flags.
const reportHeader = 1 + 8 + 8 + 8 + 1

var errMalformed = errors.New("a message or record of an elastic job is malformed")

type message interface {
	kind() byte
	append(wire.Writer) wire.Writer
}

// seek asks a node for the jobs of a name. It comes from a member that has no job yet, or from a job that looks for rivals.
type seek struct {
	name   string
	seeker ID   // 0 for a job
	create bool // the seeker would found the job
	live   bool // the job that asks is live
}

// offer answers a seek.
type offer struct {
	name     string
	seeker   ID
	creator  ID // the lowest of the node's members that would found the job, or 0
	jobs     []sighting
	indirect indirectInfo
}

// sighting is what one node knows of a job.
type sighting struct {
	live, majority bool
	roster         *roster
}

// report is all that a node has to say under one roster. It is sent when it changes, and as a heartbeat.
type report struct {
	number, epoch uint64
	flags         reportFlags
	standings     []standing  // of the node's members
	silent        []string    // the roster's nodes that it does not hear
	guests        []string    // the nodes outside the roster that it hears, and that have candidates
	candidates    []candidate // its members that wait to be admitted
}

type reportFlags uint8

const (
	// attended: a member of the roster is alive on the node.
	attended reportFlags = 1 << iota
	// broken: the node has given up the epoch's group.
	broken
	// contested: a member has promised a later ballot than the first, so a proposer must finish this decision.
	contested
	// regroupOverdue and stepOverdue: a member with the state has waited for the stuck timeout, before the step or in it.
	regroupOverdue
	stepOverdue
)

// standing is how far one member has come.
type standing struct {
	rank   int
	phase  phase
	filled bool // a newcomer has got the state
	voted  bool // in the first ballot
}

type candidate struct {
	id  ID
	pid int
}

// prepare asks the members of a roster to take part in no earlier ballot.
type prepare struct {
	number uint64
	ballot ballot
}

// accept asks them to accept a value as the next roster.
type accept struct {
	ballot ballot
	value  *roster
}

// vote answers a prepare or an accept for all of a node's members.
type vote struct {
	number    uint64
	ballot    ballot
	accepting bool  // it answers an accept
	ranks     []int // those that agree
	promised  ballot
	// accepted is the latest ballot in which one of ranks had accepted before a prepare. The first ballot needs no value.
	accepted ballot
	value    *roster
}

// decided tells of a roster that has been chosen.
type decided struct{ roster *roster }

func (*seek) kind() byte    { return kindSeek }
func (*offer) kind() byte   { return kindOffer }
func (*report) kind() byte  { return kindReport }
func (*prepare) kind() byte { return kindPrepare }
func (*accept) kind() byte  { return kindAccept }
func (*vote) kind() byte    { return kindVote }
func (*decided) kind() byte { return kindDecided }

func encode(job ID, m message) []byte {
	return appendMessage(make([]byte, 0, 256), job, m)
}

func appendMessage(w wire.Writer, job ID, m message) []byte {
	return m.append(w.U8(m.kind()).U64(uint64(job)))
}

func (m *seek) append(w wire.Writer) wire.Writer {
	return w.Text(m.name).U64(uint64(m.seeker)).Bool(m.create).Bool(m.live)
}

func (m *offer) append(w wire.Writer) wire.Writer {
	w = w.Text(m.name).U64(uint64(m.seeker)).U64(uint64(m.creator)).Int(len(m.jobs))
	for _, s := range m.jobs {
		w = s.roster.append(w.Bool(s.live).Bool(s.majority))
	}
	return w.Text(m.indirect.liveOn).U64(uint64(m.indirect.creator)).Text(m.indirect.creatorOn)
}

func (m *report) append(w wire.Writer) wire.Writer {
	w = w.U64(m.number).U64(m.epoch).U8(uint8(m.flags)).Int(len(m.standings))
	for _, s := range m.standings {
		w = w.Int(s.rank).U8(uint8(s.phase)).Bool(s.filled).Bool(s.voted)
	}
	w = appendNodes(w, m.silent)
	w = appendNodes(w, m.guests)
	w = w.Int(len(m.candidates))
	for _, c := range m.candidates {
		w = w.U64(uint64(c.id)).Int(c.pid)
	}
	return w
}

func appendNodes(w wire.Writer, nodes []string) wire.Writer {
	w = w.Int(len(nodes))
	for _, node := range nodes {
		w = w.Text(node)
	}
	return w
}

func (m *prepare) append(w wire.Writer) wire.Writer { return w.U64(m.number).U64(uint64(m.ballot)) }

func (m *accept) append(w wire.Writer) wire.Writer { return m.value.append(w.U64(uint64(m.ballot))) }

func (m *vote) append(w wire.Writer) wire.Writer {
	w = w.U64(m.number).U64(uint64(m.ballot)).Bool(m.accepting).Int(len(m.ranks))
	for _, rank := range m.ranks {
		w = w.Int(rank)
	}
	return appendAccepted(w.U64(uint64(m.promised)), m.accepted, m.value)
}

func appendAccepted(w wire.Writer, accepted ballot, value *roster) wire.Writer {
	w = w.U64(uint64(accepted))
	if accepted > firstBallot {
		w = value.append(w)
	}
	return w
}

func (m *decided) append(w wire.Writer) wire.Writer { return m.roster.append(w) }

func (r *roster) append(w wire.Writer) wire.Writer {
	w = w.U64(uint64(r.job)).Text(r.name).Text(r.token).Int(r.minSize).I64(int64(r.grace)).I64(int64(r.stuckTimeout))
	w = w.U64(r.number).U64(r.epoch).U64(r.step).Bool(r.overdue).Int(len(r.members))
	for _, s := range r.members {
		w = w.U64(uint64(s.ID)).Text(s.Node).Int(s.PID).Bool(s.Holds).U64(s.Since)
	}
	w = w.U64(r.joins).U64(r.departures).Int(len(r.departed))
	for _, d := range r.departed {
		w = w.U64(uint64(d.ID)).Text(d.Node).Int(d.PID).U8(uint8(d.Cause))
	}
	return w
}

// parser reads fields, and remembers whether any was out of range.
type parser struct {
	wire.Reader
	malformed bool
}

func (p *parser) require(ok bool) { p.malformed = p.malformed || !ok }

func (p *parser) err() error {
	if p.Err() == nil && p.malformed {
		return errMalformed
	}
	return p.Err()
}

func (p *parser) id() ID { return ID(p.U64()) }

// count reads the length of a list.
func (p *parser) count(most int) int {
	n := p.Count(1)
	p.require(n <= most)
	return min(n, most)
}

// name reads that of a job or a node.
func (p *parser) name() string {
	name := p.Text()
	p.require(name != "" && len(name) <= MaxName)
	return name
}

func (p *parser) nodes() (nodes []string) {
	for range p.count(MaxMembers) {
		nodes = append(nodes, p.name())
	}
	return nodes
}

func (p *parser) rank() int {
	rank := p.Int()
	p.require(rank >= 0 && rank < MaxMembers)
	return rank
}

func (p *parser) phase() phase {
	value := phase(p.U8())
	p.require(value <= lost)
	return value
}

func (p *parser) cause() Cause {
	value := Cause(p.U8())
	p.require(value <= Ended)
	return value
}

func (p *parser) roster() *roster {
	r := &roster{}
	r.job = p.id()
	r.name = p.name()
	r.token = p.Text()
	r.minSize = p.Int()
	r.grace, r.stuckTimeout = time.Duration(p.I64()), time.Duration(p.I64())
	p.require(r.job != 0 && len(r.token) <= MaxName && r.check() == nil)

	r.number = p.U64()
	r.epoch = p.U64()
	r.step = p.U64()
	r.overdue = p.Bool()
	p.require(r.epoch >= 1 && r.epoch <= r.number)
	for range p.count(MaxMembers) {
		r.members = append(r.members, RosterEntry{ID: p.id(), Node: p.name(), PID: p.Int(), Holds: p.Bool(), Since: p.U64()})
	}

	r.joins, r.departures = p.U64(), p.U64()
	for range p.count(maxDeparted) {
		r.departed = append(r.departed, Departure{ID: p.id(), Node: p.name(), PID: p.Int(), Cause: p.cause()})
	}
	return r
}

// accepted reads a ballot, and its value if that is not implied. The value must follow the job's roster of that number.
func (p *parser) accepted(job ID, number uint64) (ballot, *roster) {
	accepted := ballot(p.U64())
	if accepted <= firstBallot {
		return accepted, nil
	}
	value := p.roster()
	p.require(value.job == job && value.number == number+1)
	return accepted, value
}

func (p *parser) offer() *offer {
	m := &offer{name: p.name(), seeker: p.id(), creator: p.id()}
	for range p.count(maxRivals) {
		m.jobs = append(m.jobs, sighting{live: p.Bool(), majority: p.Bool(), roster: p.roster()})
	}
	m.indirect = indirectInfo{liveOn: p.Text(), creator: p.id(), creatorOn: p.Text()}
	p.require(len(m.indirect.liveOn) <= MaxName && len(m.indirect.creatorOn) <= MaxName)
	return m
}

func (p *parser) report() *report {
	m := &report{number: p.U64(), epoch: p.U64(), flags: reportFlags(p.U8())}
	for range p.count(MaxMembers) {
		m.standings = append(m.standings, standing{rank: p.rank(), phase: p.phase(), filled: p.Bool(), voted: p.Bool()})
	}
	m.silent = p.nodes()
	m.guests = p.nodes()
	for range p.count(MaxMembers) {
		m.candidates = append(m.candidates, candidate{id: p.id(), pid: p.Int()})
	}
	return m
}

func (p *parser) vote(job ID) *vote {
	m := &vote{number: p.U64(), ballot: ballot(p.U64()), accepting: p.Bool()}
	for range p.count(MaxMembers) {
		m.ranks = append(m.ranks, p.rank())
	}
	m.promised = ballot(p.U64())
	m.accepted, m.value = p.accepted(job, m.number)
	return m
}

// parse returns nothing that aliases encoded.
func parse(encoded []byte) (job ID, m message, err error) {
	p := parser{Reader: wire.NewReader(encoded)}
	kind := p.U8()
	job = p.id()
	switch kind {
	case kindSeek:
		m = &seek{name: p.name(), seeker: p.id(), create: p.Bool(), live: p.Bool()}
	case kindOffer:
		m = p.offer()
	case kindReport:
		m = p.report()
	case kindPrepare:
		request := &prepare{number: p.U64(), ballot: ballot(p.U64())}
		p.require(request.ballot > firstBallot)
		m = request
	case kindAccept:
		request := &accept{ballot: ballot(p.U64()), value: p.roster()}
		p.require(request.ballot > firstBallot && request.value.job == job)
		m = request
	case kindVote:
		m = p.vote(job)
	case kindDecided:
		news := &decided{p.roster()}
		p.require(news.roster.job == job)
		m = news
	default:
		return 0, nil, fmt.Errorf("a message of an elastic job has the unknown kind %d", kind)
	}
	return job, m, p.err()
}
