package daemon

import (
	"context"
	"fmt"
	"slices"
	"time"

	"p2pd/internal/observe/recording"
	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

// verdictTimeout is how long a cancelled send waits to hear whether it was delivered after all.
const verdictTimeout = 2 * time.Second

// handle acts on one frame. An error means that the client broke the protocol, and ends the session.
func (s *session) handle(kind proto.Kind, body []byte) error {
	r := wire.NewReader(body)
	switch kind {
	case proto.KindSend:
		var f proto.Send
		f.Parse(&r)
		if err := s.followStaging(f.Place, proto.UseSendStaging); err != nil {
			return err
		}
		return s.inGroup(&r, f.Op, f.Group, func(m *member) error { return m.rank.Send(f) })
	case proto.KindRecv:
		var f proto.Recv
		f.Parse(&r)
		return s.inGroup(&r, f.Op, f.Group, func(m *member) error { return m.rank.Recv(f) })
	case proto.KindCollective:
		var f proto.Collective
		f.Parse(&r)
		return s.inGroup(&r, f.Op, f.Group, func(m *member) error { return m.part.Submit(f) })
	case proto.KindPush:
		var f proto.Push
		f.Parse(&r)
		return s.locked(&r, func() error { return s.collectives.Push(f) })
	case proto.KindAbstain:
		var f proto.Abstain
		f.Parse(&r)
		return s.locked(&r, func() error { return s.abstain(f) })
	case proto.KindAccept:
		var f proto.Accept
		f.Parse(&r)
		if err := s.followStaging(f.Place, proto.UseRecvStaging); err != nil {
			return err
		}
		return s.locked(&r, func() error { return s.transfers.Accept(f) })
	case proto.KindCopied:
		var f proto.Copied
		f.Parse(&r)
		return s.locked(&r, func() error { s.transfers.Copied(f); s.collectives.Copied(f); return nil })
	case proto.KindDelivered:
		var f proto.Delivered
		f.Parse(&r)
		return s.locked(&r, func() error { return s.transfers.Delivered(f) })
	case proto.KindCancel:
		var f proto.Cancel
		f.Parse(&r)
		return s.locked(&r, func() error { return s.cancel(f) })
	case proto.KindJoin:
		var f proto.Join
		f.Parse(&r)
		return s.locked(&r, func() error { return s.join(f) })
	case proto.KindResume:
		var f proto.Resume
		f.Parse(&r)
		return s.locked(&r, func() error { return s.resume(f) })
	case proto.KindObserve:
		var f proto.Observe
		f.Parse(&r)
		return s.locked(&r, func() error { s.observing = f.Only; return nil })
	case proto.KindLeave:
		var f proto.Leave
		f.Parse(&r)
		return s.locked(&r, func() error { s.leave(f); return nil })
	case proto.KindBench:
		var f proto.Bench
		f.Parse(&r)
		return s.locked(&r, func() error { s.startBench(f); return nil })
	case proto.KindMeet:
		var f proto.Meet
		f.Parse(&r)
		return s.locked(&r, func() error { s.meet(f); return nil })
	case proto.KindStatus:
		var f proto.Status
		f.Parse(&r)
		return ifWhole(&r, func() { s.status(f) })
	case proto.KindProfile:
		var f proto.Profile
		f.Parse(&r)
		return ifWhole(&r, func() { s.profile(f) })
	case proto.KindDoctor:
		var f proto.Doctor
		f.Parse(&r)
		return ifWhole(&r, func() { s.doctor(f) })
	case proto.KindStore:
		var f proto.Store
		f.Parse(&r)
		return ifWhole(&r, func() { s.useStore(f) })
	case proto.KindRelease:
		var f proto.Release
		f.Parse(&r)
		return s.locked(&r, func() error { s.weights.Release(f.Handle); return nil })
	case proto.KindMove:
		return s.move(&r)
	case proto.KindMap:
		return s.mapRegion(&r)
	case proto.KindUnmap:
		return s.unmapRegion(&r)
	default:
		return fmt.Errorf("unknown frame %d", kind)
	}
}

// locked runs act under the daemon's lock, if the frame was whole. What it queues is sent before
// the next read, so that frames that came together are answered together.
func (s *session) locked(r *wire.Reader, act func() error) error {
	if err := r.Err(); err != nil {
		return err
	}
	s.daemon.mu.Lock()
	defer s.daemon.mu.Unlock()
	return act()
}

// ifWhole runs act with no lock, if the frame was whole.
func ifWhole(r *wire.Reader, act func()) error {
	if err := r.Err(); err != nil {
		return err
	}
	act()
	return nil
}

func (s *session) status(f proto.Status) {
	observer := s.daemon.observer
	if f.Group == "" {
		s.deliver(answer(f.Op, observer.Status(), nil))
		return
	}
	s.slow.start(f.Op, func(ctx context.Context) (any, error) { return observer.GroupStatus(ctx, f.Group) }, nil)
}

func (s *session) profile(f proto.Profile) {
	client := recording.Client{ID: s.number, User: s.user, Context: s.ctx}
	s.slow.start(f.Op, func(ctx context.Context) (any, error) {
		return s.daemon.observer.Profiles.Handle(ctx, client, f.Request)
	}, nil)
}

func (s *session) doctor(f proto.Doctor) {
	s.slow.start(f.Op, func(ctx context.Context) (any, error) { return s.daemon.observer.Doctor(ctx) }, nil)
}

func (s *session) inGroup(r *wire.Reader, op, group uint64, act func(*member) error) error {
	return s.locked(r, func() error {
		if m := s.members[group]; m != nil && m.formed {
			return act(m)
		}
		if reason, lost := s.unresumed[group]; lost {
			s.Done(proto.Done{Op: op, Code: proto.PeerLost, Text: reason})
		} else {
			s.Done(proto.Done{Op: op, Code: proto.Invalid, Text: "the group is closed"})
		}
		return nil
	})
}

func (s *session) reply(op uint64, result any) { s.Done(answer(op, result, nil)) }

func (s *session) cancel(f proto.Cancel) error {
	if !slices.Contains([]proto.Code{proto.Cancelled, proto.TimedOut, proto.Mismatch, proto.Failed}, f.Code) {
		return fmt.Errorf("%d is not a reason to cancel", f.Code)
	}
	f.Reason = proto.Clip(f.Reason)
	if s.timeouts.Holds(f.Op) || s.collectives.Cancel(f) || s.slow.cancel(f) || s.answerMeet(proto.Done{Op: f.Op, Code: f.Code}) {
		return nil
	}
	if m := s.members[f.Op]; m != nil {
		m.cancelJoin(f.Code)
		return nil
	}
	if b := s.daemon.bench; b != nil && b.session == s && b.op == f.Op {
		b.finish(f.Code, "")
		return nil
	}
	if s.transfers.Cancel(f) {
		s.daemon.after(verdictTimeout, func() { s.transfers.Abandon(f.Op) })
	}
	return nil
}
