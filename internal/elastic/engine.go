package elastic

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"p2pd/internal/proto"
)

const (
	// MaxMembers bounds a roster. Every node of a job reports to every other, four times in a step and at each heartbeat.
	MaxMembers = 256
	// MaxJobs bounds the jobs that a node takes part in or remembers.
	MaxJobs = 256
	// MaxName bounds the bytes in the name of a job or a node.
	MaxName = 128

	// DefaultGrace is how long a node may be silent before its members are left out.
	DefaultGrace = 10 * time.Second
	// MinGrace keeps the heartbeats, of which a grace has at least four, from taking a processor.
	MinGrace = 100 * time.Millisecond
	// DefaultStuckTimeout is how long members wait for one that is alive but stuck.
	DefaultStuckTimeout = 10 * time.Minute

	// maxWait bounds the grace and the stuck timeout, so that their multiples do not overflow. It is a little over 24 days.
	maxWait = math.MaxInt32 * time.Millisecond
	maxBeat = 250 * time.Millisecond
	// maxSearches bounds the members of a node that have no job yet.
	maxSearches = 1024
	// maxVoters bounds a node's voters in one job: those in the roster, live candidates, and candidates that have gone.
	maxVoters = 3 * MaxMembers
	// maxDeparted is how many departures a roster lists, and maxRivals how many jobs of one name a node tells of.
	maxDeparted = 32
	maxRivals   = 4
	// linger is how long a node keeps a job in which it knows of no live member, to vote or to tell latecomers what was decided.
	linger = 10 * time.Minute
)

// Every error that a client gets wraps one of these.
var (
	// ErrRefused is for a wrong token, two jobs of one name, and limits.
	ErrRefused = errors.New("refused")
	// ErrEnded says that no member with the job's state is left.
	ErrEnded = errors.New("the job has ended")
	// ErrNoPath says that a newcomer's node has no path to that of a member.
	ErrNoPath = errors.New("a newcomer must reach every member")
	// ErrInvalid is for a bad argument, calls in the wrong order, and a record that cannot be used.
	ErrInvalid = errors.New("invalid")
)

// Network is how an engine reaches other nodes and the clock.
type Network interface {
	// Send sends msg at once to another node. It may be lost. The engine never changes msg afterwards.
	Send(node string, msg []byte)
	// Wake asks for a Tick at that time, in place of any that was asked for before.
	Wake(at time.Time)
}

// Config is an engine's surroundings. They, and every [Client] and [Record], are called under the engine's lock.
// So they must not block or call back.
type Config struct {
	Node    string
	Network Network
	Random  func() uint64
	// Changed, if set, hears of a job when it comes to this node, when its members change, when it loses or regains its majority,
	// and when a rival is seen.
	Changed func(proto.ElasticStatus)
}

// Engine holds a node's part in all elastic jobs. It is safe for concurrent use.
type Engine struct {
	config Config

	mu       sync.Mutex
	jobs     []*job
	searches []*search
	nodes    []string // the cluster's other live nodes
	met      bool
	wake     time.Time // of the Tick that has been asked for, or zero
	closed   bool

	indirect map[string]indirectEntry // by the name of the job
}

// New returns an engine that knows no job and no other node.
func New(config Config) *Engine { return &Engine{config: config, indirect: map[string]indirectEntry{}} }

// SetNodes says which nodes of the cluster are live. met is false if this node has seeds and has met none of them.
func (e *Engine) SetNodes(now time.Time, live []string, met bool) {
	e.mu.Lock()
	defer e.mu.Unlock()

	others := slices.DeleteFunc(slices.Clone(live), func(node string) bool { return node == e.config.Node })
	slices.Sort(others)
	grown := slices.ContainsFunc(others, func(node string) bool {
		_, known := slices.BinarySearch(e.nodes, node)
		return !known
	})
	e.nodes, e.met = others, met

	// A split may have healed, and the other side may have founded a job of the same name.
	if grown {
		for _, j := range e.jobs {
			j.surveySoon(now)
		}
	}
}

// Message takes what another node's engine has sent.
func (e *Engine) Message(now time.Time, from string, encoded []byte) error {
	id, m, err := parse(encoded)
	if err != nil {
		return err
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed || from == e.config.Node {
		return nil
	}
	switch m := m.(type) {
	case *seek:
		e.send(from, id, e.answerSeek(now, from, id, m))
	case *offer:
		e.offered(now, from, id, m)
	default:
		// A node that does not know the job says nothing, which is how it abstains.
		if j := e.job(id); j != nil {
			j.receive(now, from, m)
		}
	}
	return nil
}

// Tick does what has come due. It is harmless at any other time.
func (e *Engine) Tick(now time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return
	}

	e.wake = time.Time{}
	e.jobs = slices.DeleteFunc(e.jobs, func(j *job) bool { return j.expired(now) })
	for _, j := range e.jobs {
		j.tick(now)
	}
	for _, s := range slices.Clone(e.searches) {
		s.tick(now)
	}
}

// Abandoned reports whether a group is that of a step which a member on this node has been told to abandon, and why.
func (e *Engine) Abandoned(group string) (cause Reason, ok bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, j := range e.jobs {
		for _, v := range j.voters {
			if v.member != nil && v.member.abandoned.group == group && group != "" {
				return v.member.abandoned.cause, true
			}
		}
	}
	return Reason{}, false
}

// Needed reports whether live members elsewhere still count on this node's vote for a member that has gone.
func (e *Engine) Needed(now time.Time) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.ContainsFunc(e.jobs, func(j *job) bool { return j.needed(now) })
}

// Close makes the engine as dead as a killed daemon: it writes, sends and answers nothing more.
// Its members are not dropped for that, since their records let the next daemon go on.
func (e *Engine) Close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
}

func (e *Engine) job(id ID) *job {
	for _, j := range e.jobs {
		if j.roster.job == id {
			return j
		}
	}
	return nil
}

// jobFor returns the job of a roster, which it adds if need be.
func (e *Engine) jobFor(now time.Time, r *roster) (*job, error) {
	if j := e.job(r.job); j != nil {
		if j.roster.jobSettings != r.jobSettings {
			return nil, fmt.Errorf("%w: job %v has another name, token or settings", ErrRefused, r.job)
		}
		j.learn(now, r)
		return j, nil
	}

	if len(e.jobs) == MaxJobs {
		oldest := slices.IndexFunc(e.jobs, func(j *job) bool { return !j.hasMember() && !j.needed(now) })
		if oldest < 0 {
			return nil, fmt.Errorf("%w: this node is in %d elastic jobs already", ErrRefused, MaxJobs)
		}
		e.jobs = slices.Delete(e.jobs, oldest, oldest+1)
	}
	j := newJob(now, e, r)
	e.jobs = append(e.jobs, j)
	return j, nil
}

func (e *Engine) send(node string, job ID, m message) { e.config.Network.Send(node, encode(job, m)) }

// wakeBy makes sure of a Tick no later than at.
func (e *Engine) wakeBy(at time.Time) {
	if e.wake.IsZero() || at.Before(e.wake) {
		e.wake = at
		e.config.Network.Wake(at)
	}
}

func (e *Engine) newID() ID { return ID(max(e.config.Random(), 1)) }
