package simulation

// The daemon's end of a trainer's socket, as in package session.

import (
	"bytes"
	"math"
	"slices"
	"time"

	"p2pd/internal/collective"
	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/trace"
	"p2pd/internal/transfer"
	"p2pd/rendezvous"
)

// session is the daemon's end of one connection.
type session struct {
	trainer  *trainer
	daemon   *daemon
	up, down pipe
	// Frames to the client pass through writes first. A crash loses those that are still there.
	writes          pipe
	queued, written uint64
	crashed         bool
	unflushed       []func(*trainer) // matches that wait for the next frame, and die with the daemon

	regions   *region.Table
	shared    uint64 // how many regions of tensors there have been
	transfers *transfer.Session
	calls     *collective.Session
	resuming  *groupRecord
	claimed   *rendezvous.Rank
	place     *transfer.Rank
	part      *collective.Rank
	formed    bool
	record    rendezvous.Record
}

func (d *daemon) attach(t *trainer) *session {
	j := d.job
	s := &session{trainer: t, daemon: d, regions: region.NewTable(math.MaxInt)}
	jitter := 10 * time.Microsecond << j.IntN(9)
	s.up, s.down = pipe{world: j.world, jitter: jitter}, pipe{world: j.world, jitter: jitter}
	s.writes = pipe{world: j.world, jitter: 10 * time.Microsecond << j.IntN(11)}
	s.transfers, s.calls = d.engine.Attach(s, s.regions), d.collectives.Attach(s, s.regions)
	j.must(s.regions.Map(proto.Map{Region: workRegion, Use: proto.UseWork}, t.memory.work[:], nil))
	for i, use := range []proto.Use{proto.UseSendStaging, proto.UseRecvStaging} {
		j.must(s.regions.Map(proto.Map{Region: 1<<32 + uint64(use), Use: use}, t.memory.staging[i][:], nil))
	}
	d.sessions = append(d.sessions, s)
	return s
}

// ask sends the daemon a frame.
func (s *session) ask(act func() error) {
	s.up.carry(0, func() {
		if !s.daemon.ended {
			s.daemon.job.must(act())
		}
	})
}

// askRank is ask for a frame that needs the rank.
func (s *session) askRank(r *request, act func() error) {
	s.ask(func() error {
		if s.formed {
			return act()
		}
		if r != nil {
			s.Done(proto.Done{Op: r.id, Code: proto.PeerLost, Text: "the rank could not be taken up"})
		}
		return nil
	})
}

// tell sends the client a frame.
func (s *session) tell(act func(*trainer)) {
	s.Flush()
	s.queued++
	s.writes.carry(0, func() {
		if !s.crashed {
			s.written++
			s.down.carry(0, func() { act(s.trainer) })
		}
	})
}

func (s *session) Queued() uint64 { return s.queued }

func (s *session) Written() uint64 {
	if s.daemon.job.hastyReports {
		return s.queued
	}
	return s.written
}

func (s *session) tellOf(id uint64, act func(*trainer, *request)) {
	s.tell(func(t *trainer) {
		if r := t.requests[id]; !r.done {
			act(t, r)
		}
	})
}

func (s *session) hangUp() {
	s.daemon.job.seen["match lost"] += len(s.unflushed)
	s.writes.carry(0, func() { s.down.carry(0, s.trainer.takeStock) })
}

func (s *session) share(where proto.Where, memory []byte) proto.Place {
	s.shared++
	number := s.shared
	if where == proto.Staged || len(memory) == 0 {
		return proto.Place{Where: proto.Staged}
	}
	s.ask(func() error { return s.regions.Map(proto.Map{Region: number}, memory, nil) })
	return proto.Place{Where: proto.Shared, Region: number}
}

func (s *session) join() (err error) {
	s.claimed, err = s.daemon.groups.Claim(s.daemon.job.now, s.trainer.claim, s)
	if err != nil {
		s.Refused(err.Error())
	}
	return nil
}

func (s *session) resume(record groupRecord) (err error) {
	s.resuming = &record
	s.claimed, err = s.daemon.groups.Resume(s.daemon.job.now, s.trainer.claim, record.Record, s)
	s.formed = err == nil
	return nil
}

// leave lets the rank linger with no limit, so that a wait which never ends is found.
func (s *session) leave() error {
	if !s.formed || s.daemon.job.hastyLeaves {
		s.leaveNow()
		return nil
	}
	released := func() { s.daemon.job.must(s.leave()) }
	byCollectives := s.part.Linger(released)
	byMessages := s.place.Linger(func() { s.daemon.Go(released) })
	if byCollectives || byMessages {
		s.daemon.job.seen["linger"]++
	} else {
		s.leaveNow()
	}
	return nil
}

func (s *session) leaveNow() {
	if s.formed {
		s.formed = false
		s.place.Close("the group was closed")
		s.part.Close("the group was closed", "has left the group")
		s.claimed.Leave(s.daemon.job.now, "has left the group", true)
	}
	s.tell(func(t *trainer) { t.over = true })
}

func (s *session) Placed(epoch uint64, nodes, sites []string) rendezvous.DataPath {
	s.record = rendezvous.Record{Epoch: epoch, Nodes: nodes, Sites: sites}
	stream := trace.Counting().Open(trace.Track{Group: "job", Epoch: epoch, Rank: s.trainer.claim.Rank})

	record := s.resuming
	if record == nil {
		s.place, s.part = s.transfers.Open(stream, nodes), s.calls.Open(stream, nodes, sites)
		return rendezvous.DataPath{Messages: s.place, Collectives: s.part}
	}
	s.daemon.job.noteResumed(sites)
	s.place = s.transfers.Resume(stream, nodes, record.peers)
	s.part = s.calls.Resume(stream, nodes, sites, record.progress)
	return rendezvous.DataPath{Messages: s.place, Collectives: recovering{s.part, s.daemon.job}}
}

// recovering tells the job when a rank that has resumed goes on.
type recovering struct {
	*collective.Rank
	job *job
}

func (r recovering) Freeze(frozen bool) {
	r.Rank.Freeze(frozen)
	if !frozen {
		r.job.strikeRecovery()
	}
}

func (s *session) Unplaced() {
	s.daemon.job.seen["unplaced"]++
	s.place.Close("")
	s.part.Close("", "")
}

func (s *session) Formed(attempt uint64) {
	s.formed = true
	s.record.Attempt = attempt
	s.tell(func(t *trainer) {
		t.formed, t.record = true, s.record
		t.job.noteFormed(t)
	})
}

func (s *session) CutOff(reason string) { s.Refused(reason) }

func (s *session) Refused(string) { s.tell(func(t *trainer) { t.over = true }) }

func (s *session) Gone(d rendezvous.Departure) { s.tell(func(t *trainer) { t.gone[d.Rank] = d }) }

func (s *session) Flush() {
	unflushed := s.unflushed
	s.unflushed = nil
	for _, act := range unflushed {
		s.tell(act)
	}
}

func (*session) Behind() bool { return false }

func (s *session) Pull(proto.Pull) { s.daemon.job.violate("an input was pulled that was not held") }

func (s *session) Matched(f proto.Matched) {
	f.Data = bytes.Clone(f.Data)
	s.unflushed = append(s.unflushed, func(t *trainer) { t.matched(t.requests[f.Op], f) })
}

func (s *session) Arrived(f proto.Arrived) { s.tellOf(f.Op, (*trainer).deliver) }
func (s *session) Rewind(f proto.Rewind)   { s.tellOf(f.Op, (*trainer).rewind) }

func (s *session) Stage(id uint64, ticket int64, f proto.Copy) flow.Writer {
	// A trainer that is stopped with a copy to make may still be so when another node's daemon has ended and is back.
	j := s.daemon.job
	if f.Drain && j.seen["stopped trainer"] < 2 && j.oneIn(16) {
		j.seen["stopped trainer"]++
		s.down.free = slices.MaxFunc([]time.Time{s.down.free, j.now.Add(j.within(2 * time.Second))}, time.Time.Compare)
		j.strike()
	}
	s.tellOf(id, func(t *trainer, r *request) {
		t.copy(r, f)
		s.ask(func() error {
			copied := proto.Copied{Op: id, Ticket: ticket}
			if !s.calls.Copied(copied) {
				s.transfers.Copied(copied)
			}
			return nil
		})
	})
	return s
}

func (s *session) Save(f proto.Save) {
	data := bytes.Clone(f.Data)
	s.tellOf(f.Op, func(_ *trainer, r *request) {
		r.saved = data
		s.ask(func() error {
			s.calls.Saved(proto.Saved{Op: f.Op})
			return nil
		})
	})
}

func (s *session) Result(f proto.Result) {
	f.Data = bytes.Clone(f.Data)
	s.tellOf(f.Op, func(t *trainer, r *request) { t.gotResult(r, f) })
}

func (s *session) Done(f proto.Done) {
	s.tellOf(f.Op, func(t *trainer, r *request) {
		if f.Code == proto.OK {
			t.finish(r, "")
		} else {
			t.finish(r, f.Code.String()+": "+f.Text)
		}
	})
}

func (s *session) cancel(r *request) error {
	f := proto.Cancel{Op: r.id, Code: proto.Cancelled}
	if !s.calls.Cancel(f) && s.transfers.Cancel(f) {
		s.daemon.After(2*time.Second, func() { s.transfers.Abandon(r.id) })
	}
	return nil
}
