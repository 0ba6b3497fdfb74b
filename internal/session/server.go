// Package session serves the clients on a daemon's socket: their requests, their memory and their limits.
//
//	server.go    attaches clients, and ends them
//	session.go   is one client's life, from its hello to the release of its memory
//	requests.go  passes each frame to the part that acts on it; outbox.go carries the answers back
//	member.go    ties a client's rank to the group's state machine, which groups.go runs, and leave.go ends
//	elastic.go   runs the elastic jobs, in which membership.go is a client's place
//
// Attaching, forming groups, elastic jobs and restarts happen under one control lock. Sends, receives and collectives never take it:
// they go straight to the engines, which have a lock for each session and each group. The control lock comes before those.
package session

import (
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"p2pd/chunk"
	"p2pd/internal/awake"
	"p2pd/internal/collective"
	"p2pd/internal/elastic"
	"p2pd/internal/fdio"
	"p2pd/internal/flow"
	"p2pd/internal/gate"
	"p2pd/internal/observe"
	"p2pd/internal/quiet"
	"p2pd/internal/shm"
	"p2pd/internal/stream"
	"p2pd/internal/transfer"
	"p2pd/internal/weights"
	"p2pd/rendezvous"
)

const (
	maxClients = 1024

	// Linux allows a process 65,530 mappings, and Go cannot survive running out. So clients may each map
	// manyRegions of tensors until regionBudget is spoken for, and fewRegions after that. They stage the rest.
	manyRegions, fewRegions, regionBudget = 1000, 8, 24_000
)

// ErrStopping says that the daemon takes no more work.
var ErrStopping = errors.New("the daemon is stopping")

// Config is a server's settings, and the parts of the daemon that its clients use.
type Config struct {
	Node, Site         string
	Incarnation        uint64
	Chunks             chunk.Limits
	Grace, RestartWait time.Duration
	// Private says that the daemon belongs to one job, and ends with it.
	Private bool
	Log     *slog.Logger

	Flows          *flow.Layer
	Network        Network
	ElasticNetwork ElasticNetwork
	Cluster        Cluster
	Store          *weights.Store
	Streams        *stream.Engine
	Observer       *observe.Observer
	// Shortage returns an error while the daemon is out of file descriptors.
	Shortage func() error
	// Unmet returns an error while there may be nodes that the daemon has yet to hear of.
	Unmet func() error
	// IsNear reports whether the round trip to another node is that within a site, as far as is known.
	IsNear func(node string) bool
}

// Cluster is the part of a [rendezvous.Cluster] that clients use.
type Cluster interface {
	Members() (live, lost []rendezvous.Member)
	Problems() []error
	Meet(node string, addresses []netip.AddrPort) error
}

// Server holds a node's clients and their groups. It is safe for concurrent use.
type Server struct {
	config      Config
	warnings    *quiet.Logger
	transfers   *transfer.Engine
	collectives *collective.Engine

	greeting gate.Gate    // clients that have not said hello
	refused  atomic.Int64 // those that were not welcomed
	deserted chan struct{}
	workers  sync.WaitGroup

	// control guards what follows, and each session's members.
	control     *flow.Owner
	groups      *rendezvous.Groups
	sessions    map[*session]bool
	clients     int // the sessions that have been welcomed
	regions     int // what all sessions together may map
	lastSession uint64
	closed      bool // no client is let in
	firstClient *awake.Timer

	jobs     *elastic.Engine
	jobWatch *awake.Timer // while checkJobs is due
	hasMet   bool         // what the jobs were last told of Unmet
}

// NewServer returns a server with no client.
func NewServer(config Config) *Server {
	s := &Server{
		config: config, warnings: quiet.New(config.Log), control: config.Flows.NewOwner(),
		sessions: map[*session]bool{}, deserted: make(chan struct{}),
		// Numbers start from the time, so that traces take none for one from an earlier run.
		lastSession: uint64(time.Now().UnixMicro()),
	}
	err := shm.TrapHoles()
	if err != nil && !config.Private {
		config.Log.Info("holes in clients' memory are found only between operations", "cause", err)
	}
	s.greeting.Limit = maxClients
	s.transfers = transfer.New(config.Flows, config.Chunks)
	s.collectives = collective.New(config.Flows, config.Observer.Tracker, goroutines{}, config.IsNear)
	s.groups = s.newGroups()
	s.jobs = s.newElastic()
	s.firstClient = s.after(firstClientTimeout, s.noteIfDeserted)
	return s
}

// goroutines is the collectives' runtime. What it starts touches no memory once its collective has ended, so nothing waits for it.
type goroutines struct{}

func (goroutines) Go(work func())                      { go work() }
func (goroutines) After(delay time.Duration, f func()) { awake.AfterFunc(delay, f) }

// after runs f under the control lock, once the daemon has run for that long.
func (s *Server) after(delay time.Duration, f func()) *awake.Timer {
	return awake.AfterFunc(delay, func() {
		s.control.Lock()
		defer s.control.Unlock()
		if !s.closed {
			f()
		}
	})
}

// Attach serves a connection until it ends.
func (s *Server) Attach(socket *net.UnixConn) {
	conn, err := fdio.New(socket)
	s.control.Lock()
	defer s.control.Unlock()
	if err != nil || !s.accepting() {
		s.Refuse(socket)
		return
	}

	allowance := fewRegions
	if s.regions+manyRegions <= regionBudget {
		allowance = manyRegions
	}
	s.regions += allowance
	s.lastSession++
	client := newSession(s, s.lastSession, socket, conn, allowance)
	s.sessions[client] = true

	greeted := s.greeting.Enter(socket)
	s.workers.Go(func() { client.run(greeted) })
}

// Refuse closes a connection, and counts it.
func (s *Server) Refuse(socket net.Conn) {
	s.refused.Add(1)
	socket.Close()
}

// accepting needs the control lock.
func (s *Server) accepting() bool { return !s.stopped() && !s.groups.Draining() }

// stopped needs the control lock.
func (s *Server) stopped() bool {
	select {
	case <-s.deserted:
		return true
	default:
		return s.closed
	}
}

// Healthy takes the control lock, so it does not return while the daemon is stuck.
func (s *Server) Healthy() error {
	s.control.Lock()
	defer s.control.Unlock()
	if s.stopped() {
		return ErrStopping
	}
	return nil
}

// Ready returns an error if no client would be let in.
func (s *Server) Ready() error {
	s.control.Lock()
	defer s.control.Unlock()
	if !s.accepting() {
		return ErrStopping
	}
	return nil
}

// Close ends all sessions, and waits. Their ranks are gone for the other nodes, unless Drain came first.
func (s *Server) Close() {
	s.control.Lock()
	s.closed = true
	for client := range s.sessions {
		client.interrupt(ErrStopping)
	}
	s.control.Unlock()

	s.firstClient.Stop()
	s.workers.Wait()
	s.closeJobs()
}
