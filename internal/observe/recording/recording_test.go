package recording

import (
	"context"
	"encoding/json"
	"errors"
	"testing"
	"time"

	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
	"p2pd/rendezvous"
)

// lonely is a cluster in which node "a" hears itself, and node "mute" never answers.
type lonely struct {
	peers    *peer.Exchange
	unheard  chan struct{}
	sampling bool
}

func (l *lonely) Send(node string, msg []byte) {
	if node == "a" {
		_ = l.peers.Message(node, msg)
		return
	}
	select {
	case l.unheard <- struct{}{}:
	default:
	}
}

func (*lonely) Backlog(string) int       { return 0 }
func (*lonely) Unreachable(string) error { return nil }
func (*lonely) SharesJob(string) bool    { return false }
func (l *lonely) SetSampling(on bool)    { l.sampling = on }
func (*lonely) Sweep()                   {}

func (*lonely) Members() (live, lost []rendezvous.Member) {
	return []rendezvous.Member{{Name: "a"}, {Name: "mute"}}, nil
}

func newController(t *testing.T) (*Controller, *lonely) {
	l := &lonely{unheard: make(chan struct{}, 1)}
	l.peers = peer.NewExchange(l)
	zero := time.Now()
	tracker := trace.New(func() time.Duration { return time.Since(zero) }, func(*trace.Record) {})
	c := NewController(NewRecorder("a", l.peers, tracker, l, zero), l.peers, l, time.Hour)
	t.Cleanup(c.Close)
	return c, l
}

func handle(ctx context.Context, t *testing.T, c *Controller, request proto.ProfileRequest) (proto.ProfileResult, error) {
	encoded, err := json.Marshal(request)
	if err != nil {
		t.Fatal(err)
	}
	return c.Handle(ctx, Client{ID: 1, Context: t.Context()}, string(encoded))
}

func TestRecordsArriveWholeAcrossPagesAndTheEndOfTheBuffer(t *testing.T) {
	const count = 10_000 // three pages and a part, and most of the buffer
	c, _ := newController(t)
	started, err := handle(t.Context(), t, c, proto.ProfileRequest{Action: proto.ProfileStart, BufferBytes: 1 << 20})
	if err != nil {
		t.Fatal(err)
	}
	r := c.runs[runKey{client: 1, id: started.ID}]

	for round := range uint64(2) {
		for i := range uint64(count) {
			c.recorder.tracker.Add(trace.Track{}, trace.Record{Kind: trace.KindReduction, Seq: round*count + i, Peer: -int(i)})
		}

		node, err := r.cut(t.Context(), r.targets[0])
		if err == nil {
			err = r.download(t.Context(), r.targets[0], node)
		}
		if err != nil || len(node.Records) != count {
			t.Fatal(err, node)
		}
		for i, record := range node.Records {
			if record.Kind != trace.KindReduction || record.Seq != round*count+uint64(i) || record.Peer != -i {
				t.Fatalf("record %d of round %d is %+v", i, round, record)
			}
		}

		r.targets[0].drained = drainOf(node)
		if _, err := r.command(t.Context(), r.targets, proto.ProfileRelease); err != nil {
			t.Fatal(err)
		}
		if err := r.download(t.Context(), r.targets[0], node); !peer.Declined(err) {
			t.Fatal("records that were released gave", err)
		}
	}
}

func TestACancelledStartLeavesNoRecording(t *testing.T) {
	c, l := newController(t)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-l.unheard
		cancel()
	}()

	_, err := handle(ctx, t, c, proto.ProfileRequest{Action: proto.ProfileStart, Name: "job", All: true})
	c.workers.Wait()
	if !errors.Is(err, context.Canceled) || len(c.runs) != 0 || len(c.recorder.Status()) != 0 {
		t.Fatal(err, c.runs, c.recorder.Status())
	}
}

func TestAClientThatHasJoinedARecordingCannotFreeIt(t *testing.T) {
	c, _ := newController(t)
	_, err := handle(t.Context(), t, c, proto.ProfileRequest{Action: proto.ProfileStart, SharedAs: "job"})
	if err != nil {
		t.Fatal(err)
	}
	joined, err := handle(t.Context(), t, c, proto.ProfileRequest{Action: proto.ProfileJoin, SharedAs: "job"})
	if err != nil {
		t.Fatal(err)
	}

	_, err = handle(t.Context(), t, c, proto.ProfileRequest{Action: proto.ProfileRelease, ID: joined.ID})
	if err == nil {
		t.Error("it could empty the recording")
	}
	_, err = handle(t.Context(), t, c, proto.ProfileRequest{Action: proto.ProfileDiscard, ID: joined.ID})
	if err != nil || len(c.recorder.Status()) != 1 {
		t.Fatal(err, c.recorder.Status())
	}
}

func TestARecordingThatIsNotSharedCannotBeJoined(t *testing.T) {
	c, _ := newController(t)
	_, err := handle(t.Context(), t, c, proto.ProfileRequest{Action: proto.ProfileStart})
	if err != nil {
		t.Fatal(err)
	}
	_, err = handle(t.Context(), t, c, proto.ProfileRequest{Action: proto.ProfileJoin})
	if err == nil {
		t.Fatal("it was joined")
	}
}

func TestConnectionsAreSampledOnlyWhileSomeRecordingRuns(t *testing.T) {
	c, l := newController(t)
	for i, step := range []struct {
		action   string
		id       uint64
		sampling bool
	}{
		{proto.ProfileStart, 1, true},
		{proto.ProfilePause, 1, false},
		{proto.ProfileStart, 2, true},
		{proto.ProfileResume, 1, true},
		{proto.ProfileStop, 2, true},
		{proto.ProfileDiscard, 1, false},
		{proto.ProfileResume, 2, false},
	} {
		order := command{Action: step.action, ID: recordingID{Starter: "a", Number: step.id}, Settings: settings{Bytes: minBuffer, Lease: time.Hour}}
		_, err := c.recorder.answerCommand(t.Context(), "a", order)
		if err != nil || l.sampling != step.sampling {
			t.Fatalf("after step %d, sampling is %v: %v", i, l.sampling, err)
		}
	}
}
