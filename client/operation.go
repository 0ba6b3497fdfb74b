package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
)

const (
	defaultTimeout = 30 * time.Minute
	// confirmTimeout is how long the daemon gets to confirm a cancellation. It spends up to 2 seconds asking the peer.
	confirmTimeout = 5 * time.Second
)

// patient marks a context that ends when progress stops, and so needs no default deadline.
type patient struct{}

// payload is the bytes of a message, wherever they are.
type payload interface {
	io.ReaderAt
	io.WriterAt
}

// operation is one request. After submit, only the reading goroutine changes it, but for what Daemon.mu guards.
type operation struct {
	id    uint64
	what  func() string
	group *Group

	// These are for posting it again. Daemon.writing guards the first three.
	request         frame
	order           uint64
	posted, matched bool
	givenUp         proto.Code // guarded by Daemon.mu

	payload    payload
	shared     []*Shared
	collective *collective
	inline     int64
	// choose, for a receive, finds the memory for the message that has matched.
	choose func(meta []byte, size int64) (payload, error)
	source int
	long   *gathering

	disarm func()
	frozen *awake.Timer // guarded by Daemon.mu
	own    error        // why this client gave up
	done   chan struct{}
	result string
	joined *Group
	err    error
}

// submit starts an operation. request runs while frames are held in order, so it may write some of its own first.
func (d *Daemon) submit(ctx context.Context, op *operation, request func() (frame, error)) {
	op.done, op.disarm = make(chan struct{}), func() {}
	if ctx.Err() != nil && op.collective == nil { // the other ranks must hear of a collective
		d.finish(op, errorFor(codeFor(ctx), ""))
		return
	}
	release := func() {}
	if _, bounded := ctx.Deadline(); !bounded && ctx.Value(patient{}) == nil {
		ctx, release = context.WithTimeout(ctx, defaultTimeout)
	}
	d.mu.Lock()
	d.lastOp++
	op.id = d.lastOp
	d.mu.Unlock()
	// This is armed before anything can block, since a frozen daemon blocks writes too.
	written := make(chan struct{})
	defer close(written)
	stop := context.AfterFunc(ctx, func() { d.cancel(op, codeFor(ctx), written) })
	op.disarm = func() {
		stop()
		release()
	}

	d.writing.Lock()
	defer d.writing.Unlock()
	err := d.ending()
	var f frame
	if err == nil {
		f, err = request()
	}
	if err != nil {
		d.finish(op, err)
		return
	}
	d.posted++
	op.request, op.order = f, d.posted
	d.mu.Lock()
	d.ops[op.id] = op
	d.mu.Unlock()
	op.posted = d.writeLocked(nil, f)
}

func codeFor(ctx context.Context) proto.Code {
	if errors.Is(errors.Join(ctx.Err(), context.Cause(ctx)), context.DeadlineExceeded) {
		return proto.TimedOut
	}
	return proto.Cancelled
}

func (d *Daemon) cancel(op *operation, code proto.Code, written <-chan struct{}) {
	d.mu.Lock()
	select {
	case <-op.done:
		d.mu.Unlock()
		return
	default:
		op.frozen, op.givenUp = awake.AfterFunc(confirmTimeout, d.giveUp), cmp.Or(op.givenUp, code)
	}
	d.mu.Unlock()
	<-written
	d.write(proto.Cancel{Op: op.id, Code: code})
}

// reject gives an operation up for a reason of this client's own, which the other end is told.
func (d *Daemon) reject(op *operation, err error) {
	code, reason := proto.Failed, err.Error()
	if errors.Is(err, ErrMismatch) {
		code = proto.Mismatch
	}
	d.mu.Lock()
	op.own, op.givenUp = err, code
	d.mu.Unlock()
	d.write(proto.Cancel{Op: op.id, Code: code, Reason: proto.Clip(reason)})
}

func (d *Daemon) done(op *operation, f proto.Done) {
	switch {
	case op.own != nil:
		d.finish(op, op.own)
	case f.Code != proto.OK:
		d.finish(op, errorFor(f.Code, f.Text))
	default:
		op.result = f.Text
		d.finish(op, nil)
	}
}

func (d *Daemon) finish(op *operation, err error) {
	if err != nil {
		op.err = fmt.Errorf("%s: %w", op.what(), err)
	}
	op.disarm()
	c := op.collective
	if c != nil && err == nil {
		copy(c.final, c.out.Data)
		if f, posted := op.request.(proto.Collective); posted {
			op.group.record.Written = max(op.group.record.Written, f.Seq)
		}
	}
	for _, s := range op.shared {
		s.release()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if c != nil && c.work != nil {
		c.work.users--
	}
	delete(d.ops, op.id)
	d.inline -= op.inline
	if op.frozen != nil {
		op.frozen.Stop()
	}
	close(op.done)
}

func (d *Daemon) matched(op *operation, f proto.Matched) {
	op.source, op.matched, op.group.matched[f.Src] = f.Src, true, max(op.group.matched[f.Src], f.Seq)
	var err error
	op.long, err = gatheringFor(f)
	if err == nil && op.long == nil {
		op.payload, err = op.choose(f.Meta, f.Size)
	}
	if err == nil && f.How == proto.DataInline {
		if _, err = op.payload.WriteAt(f.Data, 0); err == nil {
			d.deliver(op)
			return
		}
	}
	if err == nil {
		d.writing.Lock()
		var place proto.Place
		if place, err = d.place(op, proto.UseRecvStaging); err == nil {
			d.writeLocked(nil, proto.Accept{Op: op.id, Place: place})
		}
		d.writing.Unlock()
	}
	if err != nil {
		d.reject(op, err)
	}
}

func (d *Daemon) deliver(op *operation) {
	if op.own == nil {
		d.write(proto.Delivered{Op: op.id})
		d.finish(op, nil)
	}
}

// place says where the daemon finds a payload, and first shares that memory if it has not been. It needs d.writing.
func (d *Daemon) place(op *operation, staging proto.Use) (proto.Place, error) {
	var place proto.Place
	if whole, ok := op.payload.(*spans); ok && len(whole.parts) == 1 && d.shareIfShared(op, whole.parts[0], &place) {
		return place, nil
	}
	if d.staging[staging].memory == nil {
		file, memory, err := allocate(proto.StagingSize)
		if err != nil {
			return proto.Place{}, err
		}
		d.writeLocked(file, proto.Map{Region: uint64(staging), Size: proto.StagingSize, Use: staging})
		d.mu.Lock()
		d.staging[staging] = stagingArea{file, memory}
		d.mu.Unlock()
	}
	return proto.Place{Where: proto.Staged}, nil
}
