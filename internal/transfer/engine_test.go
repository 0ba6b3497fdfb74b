package transfer

import (
	"bytes"
	"slices"
	"testing"

	"p2pd/chunk"
	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/stripe"
	"p2pd/internal/trace"
	"p2pd/internal/wire"
)

// recorder is a client that answers nothing, and a network whose far end takes every flow and never sends a chunk.
type recorder struct {
	t         testing.TB
	here, far *flow.Layer
	farOwner  *flow.Owner
	toFar     [][]byte
	refusal   error // of the last message from the far end

	offered  []message
	outcomes []flow.Outcome
	matched  []proto.Matched
	done     []proto.Done
	copies   []proto.Copy
	lent     map[stripe.Key]int
	backlog  int
	flushes  int
	behind   bool
}

func (r *recorder) Send(_ string, msg []byte) { r.toFar = append(r.toFar, bytes.Clone(msg)) }
func (r *recorder) Flush()                    { r.flushes++ }
func (r *recorder) Matched(f proto.Matched)   { r.matched = append(r.matched, f) }
func (r *recorder) Done(f proto.Done)         { r.done = append(r.done, f) }
func (r *recorder) Behind() bool              { return r.behind }
func (*recorder) Arrived(proto.Arrived)       {}
func (*recorder) Rewind(proto.Rewind)         {}
func (*recorder) Queued() uint64              { return 0 }
func (*recorder) Written() uint64             { return 0 }

func (r *recorder) Stage(_ uint64, _ int64, request proto.Copy) flow.Writer {
	r.copies = append(r.copies, request)
	return r
}

func (r *recorder) Finished(o flow.Outcome) { r.outcomes = append(r.outcomes, o) }
func (*recorder) Sent(int64)                {}
func (*recorder) Refused(int64)             {}
func (*recorder) Credited()                 {}

// network is the recorder as this node's links.
type network struct{ *recorder }

func (n network) Expect(_ string, key stripe.Key, m []byte) { n.lent[key] = len(m) }
func (n network) Revoke(_ string, key stripe.Key)           { delete(n.lent, key) }
func (n network) Backlog(string) int                        { return n.backlog }
func (network) Put(string, stripe.Chunk)                    {}
func (network) Recall(string, stripe.Key)                   {}
func (network) Width(string) int                            { return 4 }
func (network) Window(string, int64) int64                  { return 1 << 30 }
func (network) InFlight(string) int64                       { return 0 }
func (network) BandwidthDelay(string) int64                 { return 0 }
func (network) Unreachable(string) error                    { return nil }

func (n network) Flush(string) {
	for _, msg := range n.toFar {
		must(n.t, n.far.Message("here", msg[1:]))
	}
	n.toFar = nil
}

// farNetwork delivers when it is flushed.
type farNetwork struct {
	network
	queued [][]byte
}

func (n *farNetwork) Send(_ string, msg []byte) { n.queued = append(n.queued, bytes.Clone(msg)) }

func (n *farNetwork) Flush(string) {
	queued := n.queued
	n.queued = nil
	for _, msg := range queued {
		n.refusal = n.here.Message("there", msg[1:])
	}
}

// offer has the far end offer a message.
func (r *recorder) offer(m message) {
	r.farOwner.Lock()
	defer r.farOwner.Unlock()
	new(flow.Out).Offer(r.farOwner, r, "here", flow.Messages, m.Append(nil))
}

// The far end numbers its flows from here, in steps of two.
const firstFlow = 2

var (
	testLimits  = chunk.Limits{Min: 128 << 10, Max: 1 << 20}
	testStaging = make([]byte, proto.StagingSize)
)

func rankZero(t testing.TB) (*Rank, *recorder) {
	r := &recorder{t: t, lent: map[stripe.Key]int{}}
	r.here, r.far = flow.New(network{r}, flow.DefaultLimits, 0), flow.New(&farNetwork{network: network{r}}, flow.DefaultLimits, 0)
	r.farOwner = r.far.NewOwner()
	r.far.Handle(flow.Messages, func(from flow.Message) error {
		m, err := parseMessage(from.Body)
		r.offered = append(r.offered, m)
		return err
	})
	s := New(r.here, testLimits).Attach(r, region.NewTable(0))
	must(t, s.regions.Map(proto.Map{Region: 1, Use: proto.UseSendStaging}, testStaging, nil))
	must(t, s.regions.Map(proto.Map{Region: 2, Use: proto.UseRecvStaging}, testStaging, nil))
	return s.Open(trace.Counting().Open(trace.Track{Group: "job", Epoch: 9}), append([]string{"here"}, slices.Repeat([]string{"there"}, 12)...)), r
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func offerOf(src int, seq uint64, tag, size int64) message {
	return message{kind: kindOffer, epoch: 9, src: src, seq: seq, tag: tag, plan: chunk.Split(size, 4, testLimits)}
}

func TestSendersThatStallHoldOnlyTheStagingOfChunksThatHaveBegunToCome(t *testing.T) {
	rank, r := rankZero(t)
	for src := 1; src <= 12; src++ {
		must(t, rank.Recv(proto.Recv{Op: uint64(src), Src: src}))
		r.offer(offerOf(src, 1, 0, 1<<30))
		must(t, rank.session.Accept(proto.Accept{Op: uint64(src), Place: proto.Place{Where: proto.Staged}}))
		r.here.Arriving("there", stripe.Key{Flow: uint64(firstFlow * src)}, 1<<20)
	}
	if held := proto.StagingSize - rank.session.in.Pool.Free(); len(r.lent) != 12 || held != 12<<20 {
		t.Fatalf("%d chunks are expected, in %d bytes", len(r.lent), held)
	}
	rank.Close("")
	if len(r.lent) > 0 || rank.session.engine.Stored() != 0 || r.here.Open() != 0 {
		t.Fatalf("closing left %d chunks and %d bytes", len(r.lent), rank.session.engine.Stored())
	}
}

func TestAMatchInNamedMemoryWakesTheClientOnlyIfTheMessageIsLargeOrStaged(t *testing.T) {
	bounce := proto.Place{Where: proto.Shared, Region: 3}
	for _, c := range []struct {
		place   proto.Place
		size    int64
		meta    string
		how     proto.How
		flushes int
	}{
		{bounce, maxQuietMatch, "same", proto.Started, 0},
		{bounce, maxQuietMatch + 1, "same", proto.Started, 1},
		{proto.Place{Where: proto.Staged}, 100_000, "same", proto.Started, 1},
		{bounce, 100_000, "else", proto.AwaitsAccept, 1},
	} {
		rank, r := rankZero(t)
		must(t, rank.session.regions.Map(proto.Map{Region: 3, Use: proto.UseBounce}, testStaging[:proto.BounceSize], nil))
		must(t, rank.Recv(proto.Recv{Op: 1, Src: 1, Size: c.size, Place: c.place, Meta: []byte("same")}))
		m := offerOf(1, 1, 0, c.size)
		m.meta = []byte(c.meta)
		r.offer(m)
		if len(r.matched) != 1 || r.matched[0].How != c.how || r.flushes != c.flushes {
			t.Errorf("%+v gave %+v and %d flushes", c, r.matched, r.flushes)
		}
	}
}

// A client that gathers a long description answers nothing until it has the first chunk, and its sender soon has no credit.
func TestDrainsComeInBatchesButAnOvertakenChunkIsNotKeptForOne(t *testing.T) {
	rank, r := rankZero(t)
	must(t, rank.Recv(proto.Recv{Op: 1, Src: 1}))
	r.offer(offerOf(1, 1, 0, 1<<30))
	must(t, rank.session.Accept(proto.Accept{Op: 1, Place: proto.Place{Where: proto.Staged}}))
	land := func(index int64) {
		r.here.Arriving("there", stripe.Key{Flow: firstFlow, Index: index}, 1<<20)
		r.here.Landed("there", stripe.Key{Flow: firstFlow, Index: index})
	}

	for index := 1; index <= 13; index++ {
		land(int64(index))
		if len(r.copies) != index/4*4 {
			t.Fatalf("after %d chunks the client was asked for %d", index, len(r.copies))
		}
	}
	land(0)
	if len(r.copies) != 14 {
		t.Fatalf("the client was asked for %+v", r.copies)
	}
}

func TestUnreceivedMessagesAreBounded(t *testing.T) {
	rank, r := rankZero(t)
	var seq uint64
	for len(r.outcomes) == 0 {
		seq++
		m := offerOf(1, seq, int64(seq), proto.MaxInline)
		m.inline, m.data = true, testStaging[:proto.MaxInline]
		r.offer(m)
		if rank.session.engine.Stored() > maxRankStore {
			t.Fatalf("%d bytes are stored", rank.session.engine.Stored())
		}
	}
	if refusal := r.outcomes[0]; refusal.Code != proto.Limit {
		t.Fatalf("the sender was told %+v", refusal)
	}
	must(t, rank.Recv(proto.Recv{Op: 1, Src: 1, Tag: 1}))
	must(t, rank.Recv(proto.Recv{Op: 2, Src: 1, Tag: int64(seq - 1)}))
	if len(r.matched) != 2 || r.matched[0].How != proto.DataInline || r.matched[1].How == proto.DataInline {
		t.Fatal("the first message should have kept its data, and the last should be fetched again")
	}
}

// Message 1 stays pending, so the floor never rises. Every other message is one that its sender cancelled unseen.
func TestTheLedgerIsBoundedUntilTheFloorRises(t *testing.T) {
	rank, r := rankZero(t)
	deliver := func(seq, floor uint64) proto.Code {
		must(t, rank.Recv(proto.Recv{Op: seq, Src: 1}))
		m := offerOf(1, seq, 0, 0)
		m.inline, m.floor = true, floor
		r.matched = r.matched[:0]
		r.offer(m)
		if len(r.matched) > 0 {
			must(t, rank.session.Delivered(proto.Delivered{Op: r.matched[0].Op}))
		}
		return r.outcomes[len(r.outcomes)-1].Code
	}
	seq := uint64(3)
	for deliver(seq, 1) == proto.OK {
		seq += 2
		if seq > 3*maxLedgerRuns {
			t.Fatalf("the ledger has grown to %d runs", rank.ledgerRuns)
		}
	}
	if code := deliver(seq+1, seq+1); seq < 2*maxLedgerRuns || code != proto.OK || rank.ledgerRuns != 1 {
		t.Fatalf("message %d was refused, and the next ended with %v and left %d runs", seq, code, rank.ledgerRuns)
	}
}

func TestAFullStoreLocksOutNeitherReceivesNorOtherRanks(t *testing.T) {
	rank, r := rankZero(t)
	offer := func(epoch, seq uint64) (taken bool) {
		m, told := offerOf(1, seq, 0, 10), len(r.outcomes)
		m.epoch = epoch
		r.offer(m)
		return len(r.outcomes) == told
	}
	var hogs []*Rank
	for epoch := range uint64(4) {
		hog := rank.session.engine.Attach(r, region.NewTable(0)).Open(trace.Counting().Open(trace.Track{Epoch: epoch}), rank.nodes)
		hogs = append(hogs, hog)
		for seq := uint64(1); offer(epoch, seq); {
			seq++
		}
	}
	if must(t, hogs[0].Recv(proto.Recv{Op: 1, Src: 1})); !offer(9, 1) || len(r.matched) != 1 || rank.session.engine.Stored() > MaxStore {
		t.Fatalf("%d receives matched, with %d bytes stored: %+v", len(r.matched), rank.session.engine.Stored(), r.outcomes[len(r.outcomes)-1])
	}
}

func TestABurstDuringAnOutageCostsOnlyItsOwnSends(t *testing.T) {
	rank, r := rankZero(t)
	send := func(op uint64, backlog, meta int) {
		r.backlog = backlog
		must(t, rank.Send(proto.Send{Op: op, Dst: 1, Seq: op, Size: 4, Data: testStaging[:4], Meta: testStaging[:meta]}))
	}
	send(1, 0, 10)
	send(2, longBacklog, 10)
	send(3, longBacklog, proto.MaxShortDescription)
	if len(r.offered) != 2 || !r.offered[0].inline || r.offered[1].inline || len(r.done) != 1 || r.done[0].Code != proto.Limit {
		t.Fatalf("it offered %+v, and the client was told %+v", r.offered, r.done)
	}
}

func TestPayloadsWaitForAClientThatIsBehind(t *testing.T) {
	rank, r := rankZero(t)
	m := offerOf(1, 1, 0, 4)
	m.inline, m.data, r.behind = true, testStaging[:4], true
	must(t, rank.Recv(proto.Recv{Op: 1, Src: 1}))
	if r.offer(m); r.matched[0].How == proto.DataInline {
		t.Fatal("the payload was added to what it has not read")
	}
}

func TestClosingKeepsTheSlotsThatTheClientHasYetToDrain(t *testing.T) {
	rank, r := rankZero(t)
	must(t, rank.Recv(proto.Recv{Op: 1, Src: 1}))
	r.offer(offerOf(1, 1, 0, 100_000))
	must(t, rank.session.Accept(proto.Accept{Op: 1, Place: proto.Place{Where: proto.Staged}}))
	r.here.Arriving("there", stripe.Key{Flow: firstFlow}, 100_000)
	r.here.Landed("there", stripe.Key{Flow: firstFlow})
	if rank.Close(""); len(r.done) > 0 || rank.session.in.Pool.Free() == proto.StagingSize {
		t.Fatal("the slot could be given to another group")
	}
	if must(t, rank.session.Delivered(proto.Delivered{Op: 1})); rank.session.in.Pool.Free() != proto.StagingSize {
		t.Fatal("the slot was never freed")
	}
}

func TestTheWaitForACancelledSendDoesNotEndALaterOneWithItsNumber(t *testing.T) {
	rank, r := rankZero(t)
	must(t, rank.Send(proto.Send{Op: 1, Dst: 1, Seq: 1}))
	rank.session.Cancel(proto.Cancel{Op: 1, Code: proto.Cancelled})
	rank.Gone(1, "has left", true)

	must(t, rank.Send(proto.Send{Op: 1, Dst: 2, Seq: 1}))
	rank.session.Abandon(1)
	if len(r.done) != 1 {
		t.Fatalf("the client was told %+v", r.done)
	}
}

func TestOperationsInFlightAreBounded(t *testing.T) {
	rank, r := rankZero(t)
	for op := range uint64(proto.MaxOperations + 1) {
		must(t, rank.Recv(proto.Recv{Op: op, Src: 1}))
	}
	if len(r.done) != 1 || r.done[0].Op != proto.MaxOperations || r.done[0].Code != proto.Limit {
		t.Fatalf("the client was told %+v", r.done)
	}
}

func TestANodeCannotSpeakForAnothersRank(t *testing.T) {
	rank, r := rankZero(t)
	if r.offer(offerOf(0, 1, 0, 10)); r.refusal == nil || rank.session.engine.Stored() != 0 {
		t.Fatal("the offer was taken")
	}
}

// FuzzFrames gives the flow layer and the engine above it whatever a node might send.
func FuzzFrames(f *testing.F) {
	frame := func(kind uint8, flow uint64) wire.Writer { return wire.Writer{kind}.U64(flow) }
	const offer, credit, blocked, withdraw, outcome = 2, 4, 5, 6, 7
	offered := func(size int64) []byte {
		return frame(offer, firstFlow).U8(uint8(flow.Messages)).Bytes(offerOf(1, 1, 0, size).Append(nil))
	}
	f.Add(offered(5<<20), []byte(frame(blocked, firstFlow).I64(3)))
	f.Add(offered(10), []byte(frame(withdraw, firstFlow).U8(1).Text("why")))
	f.Add([]byte(frame(credit, firstFlow).I64(2)), []byte(frame(outcome, firstFlow).U8(0).Text("")))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		rank, r := rankZero(t)
		must(t, rank.Recv(proto.Recv{Op: 1, Src: 1}))
		must(t, rank.Send(proto.Send{Op: 2, Dst: 1, Seq: 1, Size: 5 << 20, Place: proto.Place{Where: proto.Staged}}))
		for _, msg := range [][]byte{first, second} {
			_ = r.here.Message("there", msg)
			_ = rank.session.Accept(proto.Accept{Op: 1, Place: proto.Place{Where: proto.Staged}})
		}
		rank.Close("")
		rank.session.Detach()
		if len(r.lent) > 0 || len(r.done) != 2 || rank.session.engine.Stored() != 0 || r.here.Open() != 0 {
			t.Fatalf("%d chunks are lent, %d operations ended and %d bytes are stored", len(r.lent), len(r.done), rank.session.engine.Stored())
		}
	})
}
