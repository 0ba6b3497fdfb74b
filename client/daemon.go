package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
	"p2pd/internal/shm"
	"p2pd/internal/wire"
)

// The results of Status and Bench. Their JSON is what `p2pd status --json` prints, and docs/commands.md lists the fields.
type (
	// Status is a daemon's view of the cluster.
	Status = proto.StatusResult
	// Member is a node of the cluster.
	Member = proto.Member
	// GroupStatus describes one rank that is held on the daemon's node.
	GroupStatus = proto.GroupStatus
	// Diagnosis is what all the ranks of a group are doing, and who holds them up.
	Diagnosis = proto.Diagnosis
	// LinkStatus describes one open link.
	LinkStatus = proto.LinkStatus
	// BenchResult is what the links to a node carried, and in how long.
	BenchResult = proto.BenchResult
)

// Daemon is a connection to a daemon.
//
// One goroutine reads the socket. It alone copies payloads and ends operations, so no copy outlives its operation.
type Daemon struct {
	socket     atomic.Pointer[connection] // it changes under writing
	path       string
	node       string
	parting    *proto.Parting // what a daemon that will restart said last
	maxRegions int            // further shared memory is staged like any other
	ended      chan struct{}
	impatient  atomic.Bool // it will wait for no daemon to come back

	// writing orders frames, and guards what must agree with that order. It is taken before mu.
	writing   sync.Mutex
	frame     []byte
	posted    uint64           // operations
	regions   map[*Shared]bool // those that the daemon has mapped
	workAreas []*workArea

	mu      sync.Mutex
	ops     map[uint64]*operation
	groups  map[uint64]*Group
	lastOp  uint64
	inline  int64 // bytes of unfinished inline sends
	staging map[proto.Use]stagingArea
	cause   error // why the connection has ended, or is ending
}

// Node returns the name of the daemon's node.
func (d *Daemon) Node() string { return d.node }

// Status describes the daemon, with only the named group unless that is empty. That group is also diagnosed, on all its nodes.
func (d *Daemon) Status(ctx context.Context, group string) (Status, error) {
	var status Status
	err := d.ask(ctx, "status", &status, func(op uint64) frame { return proto.Status{Op: op, Group: group} })
	return status, err
}

// Bench fills the links to another node for the given time.
func (d *Daemon) Bench(ctx context.Context, node string, duration time.Duration) (BenchResult, error) {
	var result BenchResult
	if err := d.awaitNode(ctx, node); err != nil {
		return result, err
	}
	request := func(op uint64) frame {
		return proto.Bench{Op: op, Node: node, Milliseconds: int(min(duration, 24*time.Hour).Milliseconds())}
	}
	err := d.ask(ctx, fmt.Sprintf("bench to node %q", node), &result, request)
	return result, err
}

// Close leaves every group, which cancels its operations, and ends the connection. It may be repeated.
// If the daemon is away, it waits up to 5 seconds to tell it.
func (d *Daemon) Close() error {
	frozen := awake.AfterFunc(confirmTimeout, d.giveUp)
	defer frozen.Stop()
	d.mu.Lock()
	d.cause = cmp.Or[error](d.cause, &failure{ErrDaemon, "the connection was closed"})
	var leaves []frame
	for _, g := range d.groups {
		leaves = append(leaves, proto.Leave{Group: g.id})
	}
	d.mu.Unlock()
	d.settle("the connection was closed", func(*operation) bool { return true })
	d.write(leaves...)
	_ = d.socket.Load().CloseWrite() // it fails only if the connection has ended
	<-d.ended
	return nil
}

// settle cancels operations and waits for them. Leaving a group with them in flight would give their two ends different outcomes.
func (d *Daemon) settle(reason string, which func(*operation) bool) {
	var pending []*operation
	var cancels []frame
	d.mu.Lock()
	for _, op := range d.ops {
		if which(op) {
			op.givenUp = cmp.Or(op.givenUp, proto.Cancelled)
			pending, cancels = append(pending, op), append(cancels, proto.Cancel{Op: op.id, Code: proto.Cancelled, Reason: reason})
		}
	}
	d.mu.Unlock()
	d.write(cancels...)
	for _, op := range pending {
		<-op.done
	}
}

type stagingArea struct {
	file   *os.File
	memory []byte
}

type frame interface{ Append([]byte) []byte }

// write ignores errors: the reader meets them too, with the daemon's last words.
func (d *Daemon) write(frames ...frame) {
	d.writing.Lock()
	defer d.writing.Unlock()
	d.writeLocked(nil, frames...)
}

// writeLocked reports false if the daemon had gone.
func (d *Daemon) writeLocked(file *os.File, frames ...frame) bool {
	var err error
	d.frame = d.frame[:0]
	for _, f := range frames {
		d.frame = f.Append(d.frame)
	}
	if file == nil {
		_, err = d.socket.Load().Write(d.frame)
	} else {
		_, _, err = d.socket.Load().WriteMsgUnix(d.frame, unix.UnixRights(int(file.Fd())), nil)
	}
	return err == nil
}

func (d *Daemon) ask(ctx context.Context, what string, result any, request func(op uint64) frame) error {
	op := &operation{what: func() string { return what }}
	d.submit(ctx, op, func() (frame, error) { return request(op.id), nil })
	if <-op.done; op.err != nil {
		return op.err
	}
	return json.Unmarshal([]byte(op.result), result)
}

// ending returns why the connection has ended, or is ending.
func (d *Daemon) ending() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.cause
}

func (d *Daemon) giveUp() {
	d.abort(fmt.Errorf("the daemon has not answered for %v: it is frozen or overloaded", confirmTimeout))
}

func (d *Daemon) abort(cause error) {
	d.mu.Lock()
	d.cause = cmp.Or[error](d.cause, &failure{ErrDaemon, cause.Error()})
	d.mu.Unlock()
	d.impatient.Store(true)
	d.socket.Load().Close()
}

// serve acts on frames until the connection ends. released says that the daemon has let go of this client's memory.
func (d *Daemon) serve() (released bool, err error) {
	for frames := &d.socket.Load().frames; err == nil; {
		var kind proto.Kind
		var body []byte
		if kind, body, err = frames.Next(); err == nil {
			err = d.dispatch(kind, body)
		}
	}
	switch {
	case errors.Is(err, errFatal):
		return true, err
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET):
		return true, d.reconnect()
	}
	return false, fmt.Errorf("the connection to the daemon failed: %w", err)
}

func (d *Daemon) read() {
	var released bool
	var err error
	for err == nil {
		released, err = d.serve()
	}
	d.abort(err)

	d.writing.Lock()
	defer d.writing.Unlock()
	d.mu.Lock()
	ops := d.ops
	d.ops = map[uint64]*operation{}
	d.mu.Unlock()
	for _, op := range ops {
		cause := d.cause
		for _, s := range op.shared {
			if !released {
				cause = errors.Join(cause, s.detach())
			}
		}
		d.finish(op, cause)
	}
	for _, s := range d.staging {
		s.file.Close()
		shm.Unmap(s.memory)
	}
	for _, w := range d.workAreas {
		w.letGo()
	}
	for s := range d.regions {
		s.forget(d)
	}
	close(d.ended)
}

var errFatal = errors.New("the daemon closed the connection")

func (d *Daemon) dispatch(kind proto.Kind, body []byte) error {
	r := wire.NewReader(body)
	switch kind {
	case proto.KindFatal:
		return fmt.Errorf("%w: %s", errFatal, r.Text())
	case proto.KindParting:
		d.parting = new(proto.Parting)
		d.parting.Parse(&r)
		return r.Err()
	case proto.KindGone:
		var f proto.Gone
		f.Parse(&r)
		d.noteGone(f)
		return r.Err()
	}
	peek := r
	d.mu.Lock()
	op := d.ops[peek.U64()]
	d.mu.Unlock()
	if op == nil {
		return peek.Err()
	}
	switch kind {
	case proto.KindDone:
		var f proto.Done
		f.Parse(&r)
		d.done(op, f)
	case proto.KindJoined:
		var f proto.Joined
		f.Parse(&r)
		join, _ := op.request.(proto.Join)
		op.joined = d.formed(join, f.Roster)
		d.finish(op, nil)
	case proto.KindMatched:
		var f proto.Matched
		f.Parse(&r)
		d.matched(op, f)
	case proto.KindArrived:
		d.deliver(op)
	case proto.KindPull:
		d.write(proto.Push{Op: op.id, Data: op.collective.in.Data})
	case proto.KindStage:
		var f proto.Stage
		f.Parse(&r)
		d.stage(op, f)
	case proto.KindResult:
		var f proto.Result
		f.Parse(&r)
		copy(op.collective.out.Data, f.Data)
		d.finish(op, nil)
	default:
		return fmt.Errorf("unknown frame %d", kind)
	}
	return r.Err()
}
