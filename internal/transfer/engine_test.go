package transfer

import (
	"slices"
	"testing"

	"p2pd/chunk"
	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/stripe"
	"p2pd/internal/trace"
)

// recorder is a network that delivers nothing, and a client that answers nothing.
type recorder struct {
	told    []message
	matched []proto.Matched
	done    []proto.Done
	lent    map[stripe.Key]int
	backlog int
	behind  bool
}

func (r *recorder) Send(_ string, msg []byte) {
	m, _ := parseMessage(msg)
	r.told = append(r.told, m)
}
func (r *recorder) Expect(_ string, key stripe.Key, m []byte) { r.lent[key] = len(m) }
func (r *recorder) Revoke(_ string, key stripe.Key)           { delete(r.lent, key) }
func (r *recorder) Matched(f proto.Matched)                   { r.matched = append(r.matched, f) }
func (r *recorder) Done(f proto.Done)                         { r.done = append(r.done, f) }
func (r *recorder) Backlog(string) int                        { return r.backlog }
func (r *recorder) Behind() bool                              { return r.behind }
func (*recorder) Put(string, stripe.Chunk)                    {}
func (*recorder) Recall(string, stripe.Key)                   {}
func (*recorder) Width(string) int                            { return 4 }
func (*recorder) Appetite(string, int64) int64                { return maxWindow }
func (*recorder) Unreachable(string) error                    { return nil }
func (*recorder) Copy(proto.Copy)                             {}
func (*recorder) Arrived(proto.Arrived)                       {}

var (
	testLimits  = chunk.Limits{Min: 128 << 10, Max: 1 << 20}
	testStaging = make([]byte, proto.StagingSize)
)

func rankZero(t testing.TB) (*Rank, *recorder) {
	r := &recorder{lent: map[stripe.Key]int{}}
	s := New(r, testLimits).Attach(r, region.NewTable(0))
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
	return message{kind: kindOffer, name: name{9, src, 0, seq}, tag: tag, plan: chunk.Split(size, 4, testLimits), window: maxWindow}
}

func TestSendersThatStallLeaveStagingForTheNext(t *testing.T) {
	rank, r := rankZero(t)
	for src := 1; src <= 12; src++ {
		lent := len(r.lent)
		must(t, rank.Recv(proto.Recv{Op: uint64(src), Src: src}))
		must(t, rank.engine.Message("there", offerOf(src, 1, 0, 1<<30).append(nil)))
		must(t, rank.session.Accept(proto.Accept{Op: uint64(src), Place: proto.Place{Where: proto.Staged}}))
		if len(r.lent) == lent {
			t.Fatalf("rank %d got no credit", src)
		}
	}
	if rank.Close(""); len(r.lent) > 0 || rank.engine.Stored() != 0 {
		t.Fatalf("closing left %d chunks and %d bytes", len(r.lent), rank.engine.Stored())
	}
}

func TestUnreceivedMessagesAreBounded(t *testing.T) {
	rank, r := rankZero(t)
	var seq uint64
	for len(r.told) == 0 {
		seq++
		m := offerOf(1, seq, int64(seq), proto.MaxInline)
		m.inline, m.data = true, testStaging[:proto.MaxInline]
		must(t, rank.engine.Message("there", m.append(nil)))
		if rank.engine.Stored() > maxRankStore {
			t.Fatalf("%d bytes are stored", rank.engine.Stored())
		}
	}
	if refusal := r.told[0]; refusal.code != proto.Limit || refusal.seq != seq {
		t.Fatalf("the sender was told %+v", refusal)
	}
	must(t, rank.Recv(proto.Recv{Op: 1, Src: 1, Tag: 1}))
	must(t, rank.Recv(proto.Recv{Op: 2, Src: 1, Tag: int64(seq - 1)}))
	if len(r.matched) != 2 || !r.matched[0].Inline || r.matched[1].Inline {
		t.Fatal("the first message should have kept its data, and the last should be fetched again")
	}
}

func TestAFullStoreLocksOutNeitherReceivesNorOtherRanks(t *testing.T) {
	rank, r := rankZero(t)
	offer := func(epoch, seq uint64) (taken bool) {
		m, told := offerOf(1, seq, 0, 10), len(r.told)
		m.epoch = epoch
		must(t, rank.engine.Message("there", m.append(nil)))
		return len(r.told) == told
	}
	for epoch := range uint64(4) {
		rank.engine.Attach(r, region.NewTable(0)).Open(trace.Counting().Open(trace.Track{Epoch: epoch}), rank.nodes)
		for seq := uint64(1); offer(epoch, seq); {
			seq++
		}
	}
	hog := rank.engine.ranks[rankID{0, 0}]
	if must(t, hog.Recv(proto.Recv{Op: 1, Src: 1})); !offer(9, 1) || len(r.matched) != 1 || rank.engine.Stored() > MaxStore {
		t.Fatalf("%d receives matched, with %d bytes stored: %+v", len(r.matched), rank.engine.Stored(), r.told[len(r.told)-1])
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
	send(3, longBacklog, 1<<20)
	if len(r.told) != 2 || !r.told[0].inline || r.told[1].inline || len(r.done) != 1 || r.done[0].Code != proto.Limit {
		t.Fatalf("it offered %+v, and the client was told %+v", r.told, r.done)
	}
}

func TestPayloadsWaitForAClientThatIsBehind(t *testing.T) {
	rank, r := rankZero(t)
	m := offerOf(1, 1, 0, 4)
	m.inline, m.data, r.behind = true, testStaging[:4], true
	must(t, rank.Recv(proto.Recv{Op: 1, Src: 1}))
	if must(t, rank.engine.Message("there", m.append(nil))); r.matched[0].Inline {
		t.Fatal("the payload was added to what it has not read")
	}
}

func TestClosingKeepsTheSlotsThatTheClientHasYetToDrain(t *testing.T) {
	rank, r := rankZero(t)
	must(t, rank.Recv(proto.Recv{Op: 1, Src: 1}))
	must(t, rank.engine.Message("there", offerOf(1, 1, 0, 100_000).append(nil)))
	must(t, rank.session.Accept(proto.Accept{Op: 1, Place: proto.Place{Where: proto.Staged}}))
	rank.engine.Landed(stripe.Key{Flow: 1})
	if rank.Close(""); len(r.done) > 0 || rank.session.in.staging.Free() == proto.StagingSize {
		t.Fatal("the slot could be given to another group")
	}
	if must(t, rank.session.Delivered(proto.Delivered{Op: 1})); rank.session.in.staging.Free() != proto.StagingSize {
		t.Fatal("the slot was never freed")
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
	rank, _ := rankZero(t)
	if rank.engine.Message("elsewhere", offerOf(1, 1, 0, 10).append(nil)) == nil || rank.engine.Stored() != 0 {
		t.Fatal("the offer was taken")
	}
}

func FuzzMessages(f *testing.F) {
	f.Add([]byte(offerOf(1, 1, 0, 5<<20).append(nil)), []byte(message{kind: kindWant, name: name{9, 1, 0, 1}, window: 1}.append(nil)))
	f.Add([]byte(offerOf(1, 1, 0, 10).append(nil)), []byte(message{kind: kindWithdraw, name: name{9, 1, 0, 1}, reason: "why"}.append(nil)))
	f.Add([]byte(message{kind: kindCredit, name: name{9, 0, 1, 1}, transfer: 1, chunks: 2}.append(nil)),
		[]byte(message{kind: kindOutcome, name: name{9, 0, 1, 1}}.append(nil)))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		rank, r := rankZero(t)
		must(t, rank.Recv(proto.Recv{Op: 1, Src: 1}))
		must(t, rank.Send(proto.Send{Op: 2, Dst: 1, Seq: 1, Size: 5 << 20, Place: proto.Place{Where: proto.Staged}}))
		for _, msg := range [][]byte{first, second} {
			_ = rank.engine.Message("there", msg)
			_ = rank.session.Accept(proto.Accept{Op: 1, Place: proto.Place{Where: proto.Staged}})
		}
		rank.Close("")
		if rank.session.Detach(); len(r.lent) > 0 || len(r.done) != 2 || rank.engine.Stored() != 0 {
			t.Fatalf("%d chunks are lent, %d operations ended and %d bytes are stored", len(r.lent), len(r.done), rank.engine.Stored())
		}
	})
}
