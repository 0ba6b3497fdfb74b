package simulation

// A client that outlives its daemons, as client/reconnect.go does, and the daemon's end of its socket, as in package session.

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"p2pd/chunk"
	"p2pd/internal/collective"
	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/trace"
	"p2pd/internal/transfer"
	"p2pd/rendezvous"
)

// trainer holds all that must outlive a daemon.
type trainer struct {
	job     *job
	host    *host
	claim   rendezvous.Claim
	memory  *trainerMemory
	session *session // nil while its daemon is away

	script   []*request // what it has yet to start
	requests []*request
	formed   bool
	closed   bool
	over     bool // its claim was refused, or its leaving was confirmed

	record            rendezvous.Record
	gone              map[int]rendezvous.Departure
	cut               map[int]string
	sent              map[int]uint64
	matched, doubtful map[int]uint64
	called            uint64 // collectives
	ended, written    uint64
}

type trainerMemory struct {
	staging [2][chunk.MaxSize]byte
	work    [proto.WorkSize]byte
}

// trainerMemories are reused, since clearing them would take longer than a run.
var trainerMemories = sync.OnceValue(func() *[maxJobRanks]trainerMemory { return new([maxJobRanks]trainerMemory) })

type requestKind int

const (
	sending requestKind = iota
	receiving
	reducing
)

type request struct {
	kind    requestKind
	id, seq uint64
	peer    int
	call    proto.Call
	in, out []byte
	want    []byte   // what out must hold after a success
	receive *request // of a send
	where   proto.Where

	posted, matched bool
	done            bool
	failure         string
}

func (r *request) String() string {
	kind := []string{"send to", "receive from", "collective, root"}[r.kind]
	return fmt.Sprintf("%s %d, number %d, of %d bytes", kind, r.peer, r.seq, max(len(r.in), len(r.out)))
}

func (r *request) isInline() bool { return max(len(r.in), len(r.out)) <= proto.MaxInline }

func (t *trainer) String() string { return fmt.Sprintf("rank %d on %s", t.claim.Rank, t.host.name) }

func (t *trainer) pending() []*request {
	return slices.DeleteFunc(slices.Clone(t.requests), func(r *request) bool { return r.done })
}

// connect tries until there is a daemon that takes clients.
func (t *trainer) connect() {
	d := t.host.daemon
	if d.ended || d.groups.Draining() {
		t.job.after(t.job.within(4*redial), t.connect)
		return
	}
	s := d.attach(t)
	t.session = s
	if !t.formed {
		s.ask(s.join)
		return
	}

	t.job.seen["resume"]++
	remembered := t.remember()
	s.ask(func() error { return s.resume(remembered) })
	if t.closed {
		s.ask(s.leave)
		return
	}
	last := t.ended
	abstainThrough := func(seq uint64) {
		for ; last < seq; last++ {
			f := proto.Abstain{Seq: last + 1, Reason: "it was given up while its daemon restarted"}
			s.askRank(nil, func() error { return s.part.Abstain(f) })
		}
	}
	for _, r := range t.pending() {
		if r.kind == reducing {
			abstainThrough(r.seq - 1)
			last = r.seq
		}
		t.job.seen["posted again"]++
		t.post(r)
	}
	abstainThrough(t.called)
}

// groupRecord is what a trainer tells its next daemon.
type groupRecord struct {
	rendezvous.Record
	peers          []proto.PeerRecord
	cut            map[int]string
	ended, written uint64
}

func (t *trainer) remember() groupRecord {
	record := groupRecord{Record: t.record, cut: maps.Clone(t.cut), ended: t.ended, written: t.written}
	for rank := range t.claim.Size {
		record.peers = append(record.peers, proto.PeerRecord{Rank: rank, Matched: t.matched[rank], Doubtful: t.doubtful[rank]})
		if departure, gone := t.gone[rank]; gone {
			record.Gone = append(record.Gone, departure)
		}
	}
	return record
}

// parting is a daemon's last frame.
type parting struct{ atRest, doubtful bool }

// takeStock follows the end of the connection. last is nil after a crash.
func (t *trainer) takeStock(last *parting) {
	t.session = nil
	orderly := last != nil && last.atRest
	t.ended = t.called
	if !orderly || last.doubtful {
		t.doubtful = maps.Clone(t.sent)
	}
	if t.job.forgetDoubts {
		t.doubtful = nil
	}

	for _, r := range t.pending() {
		begun := r.matched
		if r.kind == reducing {
			t.ended = min(t.ended, r.seq-1)
			begun = !orderly && r.posted && !r.isInline()
		}
		if begun && r.kind == reducing {
			t.written = max(t.written, r.seq)
		}
		if begun {
			t.finish(r, "the daemon ended while this was under way")
		}
		r.posted = false
	}
	if !t.over {
		t.job.after(t.job.within(4*redial), t.connect)
	}
}

// step starts the next request of the script, and closes the group after the last if the job says so.
func (t *trainer) step() {
	j := t.job
	if len(t.script) == 0 {
		t.closeIfDone()
		return
	}
	r := t.script[0]
	t.script = t.script[1:]
	r.id = uint64(len(t.requests))
	t.requests = append(t.requests, r)
	switch r.kind {
	case sending:
		t.sent[r.peer]++
		r.seq = t.sent[r.peer]
	case reducing:
		t.called++
		r.seq = t.called
	}

	if t.session != nil {
		t.post(r)
	}
	j.after(j.within(j.pace), t.step)
}

func (t *trainer) closeIfDone() {
	if !t.job.closes || t.closed || len(t.script)+len(t.pending()) > 0 {
		return
	}
	t.closed = true
	if t.session != nil {
		t.session.ask(t.session.leave)
	}
}

func (t *trainer) post(r *request) {
	s := t.session
	r.posted = true
	switch r.kind {
	case receiving:
		s.askRank(r, func() error { return s.place.Recv(proto.Recv{Op: r.id, Src: r.peer}) })
	case sending:
		f := proto.Send{Op: r.id, Dst: r.peer, Seq: r.seq, Size: int64(len(r.in)), Data: r.in}
		if !r.isInline() {
			f.Data, f.Place = nil, s.share(r, 2*r.id, r.in)
		}
		s.askRank(r, func() error { return s.place.Send(f) })
	case reducing:
		f := proto.Collective{Op: r.id, Seq: r.seq, Call: r.call, Work: proto.Area{Region: workRegion}}
		if r.isInline() {
			f.Data = bytes.Clone(r.in)
		} else {
			f.In, f.Out = s.share(r, 2*r.id, r.in), s.share(r, 2*r.id+1, r.out)
		}
		s.askRank(r, func() error { return s.part.Submit(f) })
	}
}

// finish holds the first promise: exact data or an error.
func (t *trainer) finish(r *request, failure string) {
	j := t.job
	r.done, r.failure = true, failure
	j.after(0, t.closeIfDone)
	if failure != "" {
		j.seen["failure"]++
		return
	}

	j.seen["success"]++
	switch {
	case r.kind == sending && (!r.receive.done || r.receive.failure != ""):
		j.violate("%v: its %v succeeded, and the receive has not", t, r)
	case !bytes.Equal(r.out, r.want):
		j.violate("%v: its %v has wrong data", t, r)
	case r.kind == reducing:
		t.written = max(t.written, r.seq)
	}
}

// session is the daemon's end of one connection.
type session struct {
	trainer     *trainer
	daemon      *daemon
	up, down    pipe
	lossy, lost bool // whether frames to the client may be lost, and have been

	regions   *region.Table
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
	s.down.carry(0, func() {
		s.lost = s.lost || s.lossy && s.daemon.job.oneIn(2)
		if !s.lost {
			act(s.trainer)
		}
	})
}

func (s *session) tellOf(id uint64, act func(*trainer, *request)) {
	s.tell(func(t *trainer) {
		if r := t.requests[id]; !r.done {
			act(t, r)
		}
	})
}

func (s *session) hangUp(last *parting) {
	s.down.carry(0, func() { s.trainer.takeStock(last) })
}

func (s *session) parting() *parting {
	if !s.formed {
		return &parting{atRest: true}
	}
	return &parting{atRest: s.claimed.State().AtRest() || s.daemon.job.hastyDrains, doubtful: s.place.HasDoubts()}
}

func (s *session) share(r *request, number uint64, memory []byte) proto.Place {
	if r.where == proto.Staged || len(memory) == 0 {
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

func (s *session) leave() error {
	if s.formed {
		s.formed = false
		s.place.Close("the group was closed")
		s.part.Close("the group was closed", "has left the group")
		s.claimed.Leave(s.daemon.job.now, "has left the group", true)
	}
	s.tell(func(t *trainer) { t.over = true })
	return nil
}

func (s *session) Placed(epoch uint64, nodes []string) rendezvous.DataPath {
	s.record = rendezvous.Record{Epoch: epoch, Nodes: nodes}
	stream := trace.Counting().Open(trace.Track{Group: "job", Epoch: epoch, Rank: s.trainer.claim.Rank})
	onCut := func(rank int, cause string) { s.tell(func(t *trainer) { t.cut[rank] = cause }) }

	record := s.resuming
	if record == nil {
		s.place, s.part = s.transfers.Open(stream, nodes, onCut), s.calls.Open(stream, nodes)
		return rendezvous.DataPath{Messages: s.place, Collectives: s.part}
	}
	s.place = s.transfers.Resume(stream, nodes, onCut, record.peers)
	s.part = s.calls.Resume(stream, nodes, record.ended, record.written)
	for _, rank := range slices.Sorted(maps.Keys(record.cut)) {
		s.place.Cut(rank, record.cut[rank])
	}
	return rendezvous.DataPath{Messages: s.place, Collectives: s.part}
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
		t.job.after(t.job.quiet, t.step)
	})
}

func (s *session) Refused(string) { s.tell(func(t *trainer) { t.over = true }) }

func (s *session) Gone(d rendezvous.Departure) { s.tell(func(t *trainer) { t.gone[d.Rank] = d }) }

func (*session) Flush()       {}
func (*session) Behind() bool { return false }

func (s *session) Pull(proto.Pull) { s.daemon.job.violate("an input was pulled that was not held") }

func (s *session) Matched(f proto.Matched) {
	data := bytes.Clone(f.Data)
	s.tellOf(f.Op, func(t *trainer, r *request) {
		r.matched, r.seq = true, f.Seq
		t.matched[f.Src] = max(t.matched[f.Src], f.Seq)
		switch {
		case f.Size != int64(len(r.out)):
			t.job.violate("%v: its %v matched a message of %d bytes", t, r, f.Size)
		case f.How == proto.DataInline:
			copy(r.out, data)
			s.deliver(t, r)
		default:
			place := s.share(r, 2*r.id, r.out)
			s.ask(func() error { return s.transfers.Accept(proto.Accept{Op: r.id, Place: place}) })
		}
	})
}

func (s *session) Arrived(f proto.Arrived) { s.tellOf(f.Op, s.deliver) }

func (s *session) deliver(t *trainer, r *request) {
	s.ask(func() error { return s.transfers.Delivered(proto.Delivered{Op: r.id}) })
	t.finish(r, "")
}

func (s *session) Stage(id uint64, ticket int64, f proto.Copy) flow.Writer {
	s.tellOf(id, func(t *trainer, r *request) {
		area := t.memory.work[:]
		if r.kind != reducing {
			area = t.memory.staging[r.kind][:]
		}
		if slot := area[f.Slot:][:f.Length]; f.Drain {
			copy(r.out[f.Offset:], slot)
		} else {
			copy(slot, r.in[f.Offset:])
		}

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

func (s *session) Result(f proto.Result) {
	data := bytes.Clone(f.Data)
	s.tellOf(f.Op, func(t *trainer, r *request) {
		copy(r.out, data)
		t.finish(r, "")
	})
}

func (s *session) Done(f proto.Done) {
	s.tellOf(f.Op, func(t *trainer, r *request) {
		if f.Code == proto.OK {
			t.finish(r, "")
		} else {
			t.finish(r, fmt.Sprint(f.Code, ": ", f.Text))
		}
	})
}
