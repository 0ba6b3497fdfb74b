package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"p2pd/internal/awake"
	"p2pd/internal/collective"
	"p2pd/internal/fdio"
	"p2pd/internal/lifeline"
	"p2pd/internal/observe"
	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/shm"
	"p2pd/internal/transfer"
	"p2pd/internal/weights"
	"p2pd/internal/wire"
)

const (
	maxClients = 1024
	// helloTimeout turns away a connection that is not a client.
	helloTimeout = 5 * time.Second
	// partingTimeout is how long a client gets to read why it is being dropped.
	partingTimeout = 200 * time.Millisecond
	// maxPassedFiles bounds descriptors that have arrived ahead of their frames.
	maxPassedFiles = 8

	// Linux allows a process 65,530 mappings, and Go cannot survive running out. So clients may each map
	// manyRegions of tensors until regionBudget is spoken for, and fewRegions after that. They stage the rest.
	manyRegions, fewRegions, regionBudget = 1000, 8, 24_000
)

var (
	errStopping = errors.New("the daemon is stopping")
	errDied     = errors.New("the client's process has ended")
)

// session is one client's connection. Its goroutine owns the reading, and Daemon.mu guards the rest.
type session struct {
	daemon   *Daemon
	number   uint64
	user     int
	socket   *net.UnixConn
	conn     *fdio.Conn
	outbox   outbox
	files    []*os.File
	backings []*os.File // the memfds of staging and work areas
	staging  [proto.UseWork]*staging
	cause    atomic.Pointer[error]
	ctx      context.Context // ends with the session
	hangUp   context.CancelFunc
	slow     *slowRequests
	timeouts *observe.Timeouts
	// owesSince is the time of the first frame that has asked for an answer since the client last said anything, or 0.
	owesSince atomic.Int64

	transfers           *transfer.Session
	unresumed           map[uint64]string // groups that could not be taken up again, and why
	members             map[uint64]*member
	collectives         *collective.Session
	regions             *region.Table
	allowance           int // how many regions of tensors it may map
	welcomed, observing bool
	weights             *weights.Session
	meeting             bool   // an introduction is under way
	meetOp              uint64 // its operation, until that has been answered
}

func (s *session) Matched(f proto.Matched) { demand(s, f) }
func (s *session) Copy(f proto.Copy)       { demand(s, f) }
func (s *session) Arrived(f proto.Arrived) { demand(s, f) }
func (s *session) Pull(f proto.Pull)       { demand(s, f) }
func (s *session) Stage(f proto.Stage)     { demand(s, f) }
func (s *session) Result(f proto.Result)   { queue(s, f) }

func (s *session) Done(f proto.Done) {
	if !s.timeouts.Hold(f) {
		queue(s, f)
	}
}

// deliver ends an operation from a goroutine that holds no lock.
func (s *session) deliver(f proto.Done) {
	s.daemon.mu.Lock()
	defer s.daemon.unlock()
	if s.ctx.Err() == nil {
		queue(s, f)
	}
}

// demand queues a frame that the client must answer.
func demand[F interface{ Append([]byte) []byte }](s *session, frame F) {
	if s.owesSince.Load() == 0 {
		s.owesSince.Store(int64(s.daemon.observer.Tracker.Now()))
	}
	queue(s, frame)
}

func (s *session) Behind() bool { return s.outbox.deep() }

func (d *Daemon) attach(accepted net.Conn) {
	socket, _ := accepted.(*net.UnixConn)
	conn, err := fdio.New(socket)
	d.mu.Lock()
	defer d.unlock()
	if err != nil || d.stopped() || d.groups.Draining() || !d.socket.admits(socket) {
		d.refused.Add(1)
		socket.Close()
		return
	}
	s := &session{daemon: d, socket: socket, conn: conn, members: map[uint64]*member{}}
	s.number, s.user = d.newID(), proto.PeerUser(socket)
	s.unresumed = map[uint64]string{}
	s.weights = d.store.NewSession()
	s.ctx, s.hangUp = context.WithCancel(context.Background())
	s.slow = newSlowRequests(s.ctx, s.deliver)
	s.timeouts = d.observer.NewTimeouts(s.ctx, s.deliver)
	s.outbox.conn, s.outbox.broken = conn, s.interrupt
	if s.allowance = fewRegions; d.regions+manyRegions <= regionBudget {
		s.allowance = manyRegions
	}
	d.regions += s.allowance
	s.regions = region.NewTable(s.allowance)
	s.transfers, s.collectives = d.engine.Attach(s, s.regions), d.collectives.Attach(s, s.regions)
	d.sessions[s] = true
	greeted := d.greeting.Enter(socket)
	d.workers.Go(func() {
		defer greeted()
		s.end(s.serve(greeted))
		s.slow.wait()
		s.timeouts.Wait()
	})
}

// interrupt makes the session end once it has acted on what the client has already sent. It takes no lock.
func (s *session) interrupt(cause error) {
	if s.cause.CompareAndSwap(nil, &cause) {
		_ = s.socket.CloseRead() // it fails only if the session has ended
	}
}

func (s *session) serve(greeted func() bool) error {
	control := make([]byte, unix.CmsgSpace(4*maxPassedFiles))
	frames := proto.Scanner{Read: func(p []byte) (int, error) {
		s.daemon.mu.Lock()
		s.daemon.unlock()
		n, err := s.conn.ReadFiles(p, control, &s.files)
		if len(s.files) > maxPassedFiles {
			return 0, errors.New("it passed descriptors that no frame uses")
		}
		if errors.Is(err, fdio.ErrFilesLost) {
			return 0, cmp.Or(s.daemon.shortage(), err)
		}
		if len(s.files) > 0 {
			_ = s.daemon.shortage() // if that was the last descriptor, this frees the reserve for the next
		}
		return n, err
	}}
	patience, lateness := helloTimeout, fmt.Errorf("no hello within %v", helloTimeout)
	if shortage := s.daemon.shortage(); shortage != nil {
		patience, lateness = shortageHelloTimeout, shortage
	}
	late := awake.AfterFunc(patience, func() { s.interrupt(lateness) })
	kind, body, err := frames.Next()
	late.Stop()
	greeted()
	if err == nil {
		err = s.hello(kind, body)
	}
	for err == nil {
		if kind, body, err = frames.Next(); err == nil {
			s.owesSince.Store(0)
			err = s.handle(kind, body)
		}
	}
	if cause := s.cause.Load(); cause != nil {
		return *cause
	}
	return err
}

func (s *session) hello(kind proto.Kind, body []byte) error {
	var f proto.Hello
	r := wire.NewReader(body)
	if f.Parse(&r); kind != proto.KindHello || r.Err() != nil || f.Magic != proto.Magic {
		return errors.New("this is not p2pd's protocol")
	}
	if f.MinVersion > proto.MaxVersion || f.MaxVersion < proto.MinVersion {
		return fmt.Errorf("the client speaks socket protocol %d to %d, and the daemon %d to %d",
			f.MinVersion, f.MaxVersion, proto.MinVersion, proto.MaxVersion)
	}
	if err := s.daemon.shortage(); err != nil {
		return err
	}
	passed := s.takeFile()
	if passed != nil {
		if err := s.watchProcess(passed); err != nil {
			return err
		}
	}
	d := s.daemon
	d.mu.Lock()
	defer d.unlock()
	if d.clients >= maxClients {
		return fmt.Errorf("the daemon has %d clients, which is its limit", maxClients)
	}
	d.clients++
	s.welcomed = true
	welcome := proto.Welcome{Version: min(f.MaxVersion, proto.MaxVersion), Node: d.config.Name, Regions: s.allowance}
	if !d.config.Private { // nothing starts a job's own daemon again
		welcome.GraceMilliseconds = d.config.Grace.Milliseconds()
	}
	queue(s, welcome)
	return nil
}

func (s *session) takeFile() *os.File {
	if len(s.files) == 0 {
		return nil
	}
	file := s.files[0]
	s.files = s.files[1:]
	return file
}

// watchProcess ends the session when the client's process does, even if children that it forked keep the socket open.
func (s *session) watchProcess(passed *os.File) error {
	awaitExit, err := lifeline.Watch(passed)
	if err != nil {
		return err
	}
	s.daemon.workers.Go(func() {
		if awaitExit(s.ctx) {
			s.interrupt(errDied)
		}
	})
	return nil
}

// end lets go of everything, and closes the socket last: a client takes that to mean that its memory is free.
func (s *session) end(cause error) {
	d := s.daemon
	farewell := "died, or exited without closing the group"
	left := errors.Is(cause, io.EOF) || errors.Is(cause, syscall.ECONNRESET) || errors.Is(cause, errDied) || errors.Is(cause, errRestarting)
	switch {
	case errors.Is(cause, errStopping):
		farewell = "was lost with its node: its daemon is stopping"
	case !left:
		farewell = "was dropped by its daemon: " + cause.Error()
		d.warnings.Warn("dropped a client", "cause", cause)
	}
	d.mu.Lock()
	s.hangUp()
	for _, m := range s.members {
		m.leave(farewell, false, cause.Error())
	}
	if d.bench != nil && d.bench.session == s {
		d.bench.finish(proto.Cancelled, cause.Error())
	}
	s.weights.Close()
	s.transfers.Detach()
	regions := s.regions.Clear()
	delete(d.sessions, s)
	if !s.observing { // one that only watched may have come before the job's first rank
		d.noteIfDeserted()
	}
	d.regions -= s.allowance
	if s.welcomed {
		d.clients--
	} else if !left {
		d.refused.Add(1)
	}
	if !left {
		queue(s, proto.Fatal{Reason: cause.Error()})
	}
	d.unlock()

	s.outbox.close(s.socket)
	for _, memory := range regions {
		shm.Unmap(memory)
	}
	for _, file := range append(s.files, s.backings...) {
		file.Close()
	}
	s.socket.Close()
}
