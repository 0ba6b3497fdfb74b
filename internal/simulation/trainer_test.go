package simulation

// A client that outlives its daemons, as client/reconnect.go does, and the daemon's end of its socket, as in package session.

import (
	"bytes"
	"cmp"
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
	progress          proto.Progress
	kept              []*request // small collectives that have succeeded, and are not known to be stable
	abandoned         uint64     // see client/record.go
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

	history proto.History
	final   proto.Ranges
	marks   proto.Marks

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
	last := t.progress.Ended
	postEnded := func(through uint64) {
		for ; last < through; last++ {
			t.postEnded(last + 1)
		}
	}
	for _, r := range t.pending() {
		if r.kind == reducing {
			postEnded(r.seq - 1)
			last = r.seq
		}
		t.job.seen["posted again"]++
		t.post(r)
	}
	postEnded(t.called)
	if t.closed {
		s.ask(s.leave)
	}
}

func (t *trainer) postEnded(seq uint64) {
	i := slices.IndexFunc(t.kept, func(r *request) bool { return r.seq == seq })
	if i >= 0 {
		t.job.seen["kept input"]++
		t.post(t.kept[i])
		return
	}
	s, f := t.session, proto.Abstain{Seq: seq, Reason: "it was given up while its daemon restarted"}
	s.askRank(nil, func() error { return s.part.Abstain(f) })
}

// groupRecord is what a trainer tells its next daemon.
type groupRecord struct {
	rendezvous.Record
	peers    []proto.PeerRecord
	cut      map[int]string
	progress proto.Progress
}

func (t *trainer) remember() groupRecord {
	record := groupRecord{Record: t.record, cut: maps.Clone(t.cut), progress: t.progress}
	record.progress.Written = max(t.progress.Written, t.abandoned)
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
	t.progress.Ended = t.called
	for _, r := range t.kept {
		t.progress.Ended = min(t.progress.Ended, r.seq-1)
	}
	if t.abandoned > 0 {
		t.progress.Ended = min(t.progress.Ended, t.abandoned-1)
	}
	if !orderly || last.doubtful {
		t.doubtful = maps.Clone(t.sent)
	}
	if t.job.forgetDoubts {
		t.doubtful = nil
	}

	for _, r := range t.pending() {
		if r.kind == reducing {
			t.progress.Ended = min(t.progress.Ended, r.seq-1)
		}
		if r.kind == reducing && !orderly && r.posted && !r.isInline() {
			r.history = proto.Interrupted
		}
		if r.marks != nil {
			r.final = r.marks.Recover(r.final, r.out, t.memory.work[:])
		}
		if r.matched {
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
		f := proto.Recv{Op: r.id, Src: r.peer}
		if !r.isInline() && !t.job.oneIn(4) {
			f.Size, f.Place = int64(len(r.out)), s.share(r, 2*r.id+1, r.out)
		}
		s.askRank(r, func() error { return s.place.Recv(f) })
	case sending:
		f := proto.Send{Op: r.id, Dst: r.peer, Seq: r.seq, Size: int64(len(r.in)), Data: r.in}
		if !r.isInline() {
			f.Data, f.Place = nil, s.share(r, 2*r.id, r.in)
		}
		s.askRank(r, func() error { return s.place.Send(f) })
	case reducing:
		f := proto.Collective{Op: r.id, Seq: r.seq, Call: r.call, Work: proto.Area{Region: workRegion}, History: r.history}
		if r.isInline() {
			f.Data = bytes.Clone(r.in)
		} else {
			f.In, f.Out = s.share(r, 2*r.id, r.in), s.share(r, 2*r.id+1, r.out)
			t.addRecords(r, &f)
		}
		s.askRank(r, func() error { return s.part.Submit(f) })
	}
}

// addRecords is for a large collective. All are in place.
func (t *trainer) addRecords(r *request, f *proto.Collective) {
	if !t.job.forgetFinal {
		f.Final = slices.Clone(r.final)
	}
	if f.Out.Where == proto.Shared {
		r.marks = make(proto.Marks, proto.MarksSize(int64(len(r.out))))
		f.Marks = t.session.share(r, 1<<20+r.id, r.marks)
	}
}

func (t *trainer) dropKept(through uint64) {
	t.kept = slices.DeleteFunc(t.kept, func(r *request) bool { return r.seq <= through })
}

// finish holds the first promise: exact data or an error.
func (t *trainer) finish(r *request, failure string) {
	j := t.job
	r.done, r.failure = true, failure
	j.after(0, t.closeIfDone)
	if failure != "" {
		j.seen["failure"]++
		if r.history == proto.Interrupted {
			t.abandoned = cmp.Or(t.abandoned, r.seq)
		}
		return
	}

	j.seen["success"]++
	switch {
	case r.kind == sending && (!r.receive.done || r.receive.failure != ""):
		j.violate("%v: its %v succeeded, and the receive has not", t, r)
	case !bytes.Equal(r.out, r.want):
		j.violate("%v: its %v has wrong data", t, r)
	case r.kind == reducing && !r.isInline():
		t.progress.Written = max(t.progress.Written, r.seq)
		t.dropKept(r.seq)
	}
	switch {
	case len(r.final) > 0 && r.history == proto.Interrupted:
		j.seen[map[proto.Where]string{proto.Staged: "drained pieces", proto.Shared: "marked pieces"}[r.where]]++
	case r.history == proto.Interrupted:
		j.seen["done again"]++
	}
}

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

func (s *session) hangUp(last *parting) {
	if last != nil {
		s.Flush()
	}
	s.daemon.job.seen["match lost"] += len(s.unflushed)
	s.writes.carry(0, func() { s.down.carry(0, func() { s.trainer.takeStock(last) }) })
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

// leave lets the rank linger with no limit, so that a wait which never ends is found.
func (s *session) leave() error {
	lingers := s.formed && !s.daemon.job.hastyLeaves && s.part.Linger(s.leaveNow)
	if lingers {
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
	s.part = s.calls.Resume(stream, nodes, record.progress)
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
	data := bytes.Clone(f.Data)
	hear := func(t *trainer) {
		r := t.requests[f.Op]
		r.matched, r.seq = true, f.Seq
		t.matched[f.Src] = max(t.matched[f.Src], f.Seq)
		switch {
		case f.Size != int64(len(r.out)):
			t.job.violate("%v: its %v matched a message of %d bytes", t, r, f.Size)
		case f.How == proto.DataInline:
			copy(r.out, data)
			s.deliver(t, r)
		case f.How == proto.AwaitsAccept:
			place := s.share(r, 2*r.id, r.out)
			s.ask(func() error { return s.transfers.Accept(proto.Accept{Op: r.id, Place: place}) })
		}
	}
	s.unflushed = append(s.unflushed, hear)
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
			r.final = r.final.Add(f.Offset, f.Length)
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
		if f.Keep && !t.job.forgetInputs {
			kept := *r
			kept.in, kept.history = bytes.Clone(r.in), proto.Completed
			t.kept = append(t.kept, &kept)
		}
		t.progress.Stable = max(t.progress.Stable, f.Stable)
		t.dropKept(t.progress.Stable)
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
