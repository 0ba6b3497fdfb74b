package client

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"syscall"

	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

var errFatal = errors.New("the daemon closed the connection")

// read is the reader's goroutine. It serves one daemon after another, until the connection ends for good.
func (d *Daemon) read() {
	for {
		err := d.serve()
		hungUp := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET)
		// A daemon lets go of a client's memory before it says fatal, or closes the socket.
		released := hungUp || errors.Is(err, errFatal)
		if hungUp {
			err = d.reconnect()
		} else if !released {
			err = fmt.Errorf("the connection to the daemon failed: %w", err)
		}

		if err != nil {
			d.abort(err)
			d.end(released)
			return
		}
	}
}

// serve acts on one daemon's frames, until that fails.
func (d *Daemon) serve() error {
	frames := &d.socket.Load().frames
	d.answer = pendingAnswer{}
	for {
		kind, body, err := frames.Next()
		if err != nil {
			return err
		}
		err = d.dispatch(kind, body)
		if err != nil {
			return err
		}
		if !frames.HasMore() {
			d.sendAnswer()
		}
	}
}

// end fails all operations, and frees the connection's memory. released says that the daemon has let go of that.
func (d *Daemon) end(released bool) {
	d.writing.Lock()
	defer d.writing.Unlock()
	for _, op := range d.pending() {
		cause := d.ending()
		if !released {
			cause = errors.Join(cause, d.detachShared(op))
		}
		d.finish(op, cause)
	}

	for _, area := range d.staging {
		area.close()
	}
	d.bounce.close()
	d.spans.close()
	for _, w := range d.workAreas {
		w.letGo()
	}
	d.forgetShared()
	close(d.ended)
}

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

	// The other frames begin with the number of an operation, which may have ended meanwhile.
	peek := r
	d.mu.Lock()
	op := d.ops[peek.U64()]
	d.mu.Unlock()
	if op == nil {
		return peek.Err()
	}
	return d.dispatchTo(op, kind, r)
}

func (d *Daemon) dispatchTo(op *operation, kind proto.Kind, r wire.Reader) error {
	switch kind {
	case proto.KindDone:
		var f proto.Done
		f.Parse(&r)
		d.done(op, f)
	case proto.KindJoined:
		var f proto.Joined
		f.Parse(&r)
		d.joined(op, f.Roster)
	case proto.KindMatched:
		var f proto.Matched
		f.Parse(&r)
		d.matched(op, f)
	case proto.KindStage:
		d.stage.Parse(&r)
		d.copyStaged(op, d.stage)
		if op.collective != nil {
			op.collective.noteDrained(d.stage.Copies)
		}
	case proto.KindArrived:
		d.arrived(op)
	case proto.KindRewind:
		d.rewind(op)
	case proto.KindSave:
		var f proto.Save
		f.Parse(&r)
		op.collective.saved = bytes.Clone(f.Data)
		d.write(proto.Saved{Op: op.id})
	case proto.KindPull:
		d.write(proto.Push{Op: op.id, Data: op.collective.in.Data})
	case proto.KindResult:
		var f proto.Result
		f.Parse(&r)
		d.gotResult(op, f)
	default:
		return fmt.Errorf("unknown frame %d", kind)
	}
	return r.Err()
}
