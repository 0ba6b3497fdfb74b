package profile

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

const second = time.Second

var zero = time.Unix(1_800_000_000, 0)

// nodeWith holds one rank, and has recorded for 10 seconds by a clock that is ahead of the caller's.
func nodeWith(rank int, ahead time.Duration, records ...trace.Record) *Node {
	for i := range records {
		r := &records[i]
		r.Kind, r.Number, r.Submitted, r.Started, r.Ended = trace.KindOperation, uint64(i), r.Submitted+ahead, r.Started+ahead, r.Ended+ahead
	}
	reading, name := Reading{Theirs: ahead}, fmt.Sprint("n", rank)
	return &Node{
		RecordingStatus: proto.RecordingStatus{Node: name}, Host: name, Records: records, Early: reading, Late: reading, Wall: zero.Add(10*second + ahead),
		Cut: trace.Cut{At: ahead + 10*second, Periods: []trace.Period{{From: ahead, Until: ahead + 10*second}}, Tracks: []trace.Track{{Group: "job", Epoch: 1, Rank: rank, Size: 3}}},
	}
}

func TestDriftIsSpreadBetweenTheReadingsAndNotBeyond(t *testing.T) {
	n := Node{Early: Reading{Theirs: 100 * second, Ours: 10 * second}, Late: Reading{Theirs: 200 * second, Ours: 112 * second}}
	for theirs, ours := range map[time.Duration]time.Duration{95: 5, 100: 10, 150: 61, 200: 112, 300: 212} {
		if got := n.translate(theirs * second); got != ours*second {
			t.Errorf("%d s became %v, not %d s", theirs, got, ours)
		}
	}
}

func TestAQueuesStatisticsLeaveOutPauses(t *testing.T) {
	// The length is 1 from 1 s, 2 from 2 s, 1 from 6 s and 0 from 7 s, and nothing is recorded from 3 s to 5 s.
	n := nodeWith(0, 0, trace.Record{Submitted: second, Started: 6 * second, Ended: 8 * second}, trace.Record{Submitted: 2 * second, Started: 7 * second, Ended: 7 * second})
	n.Periods = []trace.Period{{Until: 3 * second}, {From: 5 * second, Until: 10 * second}}
	s := New(zero, []*Node{n}).Summary(2)
	want := proto.QueueSummary{
		Node: "n0", Group: "job", HTAStream: 1, Count: 4, Mean: 1, Std: math.Sqrt(2.0 / 3), P25: 0.75, P50: 1, P75: 1.25, Max: 2, TimeWeightedMean: 6.0 / 8, SecondsAtLimit: 2,
	}
	if o := s.Operations[0]; s.Seconds != 8 || s.Queues[0] != want || o.Count != 2 || o.Total != 12 || o.Queued != 10 || o.Min != 5 || o.P50 != 6 || o.Max != 7 {
		t.Fatalf("%+v", s)
	}
}

func TestTheStragglerIsTheEndOfAChainAndOverlappingWaitsCountOnce(t *testing.T) {
	wait := func(peer int, length time.Duration) trace.Record {
		return trace.Record{Operation: trace.Recv, Peer: peer, Waited: length, Started: length, Ended: length}
	}
	s := New(zero, []*Node{nodeWith(0, 0, wait(1, 9*second), wait(1, 9*second)), nodeWith(1, time.Hour, wait(2, 8*second)), nodeWith(2, 0)}).Summary(1)
	if want := (proto.WaitSummary{Group: "job", Rank: 2, Node: "n2", Seconds: 8, Waiters: 1}); *s.Straggler != want || s.Waits[1].Seconds != 9 {
		t.Fatalf("%+v", s.Waits)
	}
	working := trace.Record{Operation: trace.Send, Peer: 2, Submitted: 9900 * time.Millisecond, Started: 10 * second, Ended: 10 * second}
	if s := New(zero, []*Node{nodeWith(0, 0, wait(1, 10*second), working)}).Summary(1); s.Straggler != nil {
		t.Fatalf("%+v is blamed for a receive that held nobody up", s.Straggler)
	}
	if s := New(zero, []*Node{nodeWith(0, 0, wait(1, second)), nodeWith(1, 0, wait(0, second))}).Summary(1); s.Straggler != nil {
		t.Fatalf("%+v stands out of two that wait alike", s.Straggler)
	}
}

func TestNobodyIsBlamedOnPartOfTheEvidence(t *testing.T) {
	wait := func(peer int, length time.Duration) trace.Record {
		return trace.Record{Operation: trace.Recv, Peer: peer, Waited: length, Started: length, Ended: length}
	}
	if s := New(zero, []*Node{nodeWith(0, 0, wait(1, 2*second))}).Summary(1); s.Straggler != nil || s.UnrecordedRanks != 2 {
		t.Errorf("a rank that was not recorded may have waited longer itself: %+v", s)
	}
	filled := nodeWith(1, 0, wait(2, second))
	filled.Periods[0].Until = second
	if s := New(zero, []*Node{nodeWith(0, 0, wait(1, 9*second)), filled, nodeWith(2, 0)}).Summary(1); s.Straggler.Rank != 2 {
		t.Errorf("rank 1 waited for all of the time that its buffer lasted: %+v", s.Waits)
	}
	idle, itsPeer := nodeWith(0, 0, wait(1, 10*second)), nodeWith(1, 0)
	idle.Periods[0].From, idle.Tracks[0].Epoch, itsPeer.Tracks[0].Epoch = 1, 2, 2
	if s := New(zero, []*Node{idle, itsPeer, nodeWith(0, 0, wait(2, 3*second)), nodeWith(2, 0)}).Summary(1); s.Straggler.Rank != 2 {
		t.Errorf("an idle job comes before the one that is running: %+v", s.Waits)
	}
}

func TestArrowsTellApartChunksThatShareAKey(t *testing.T) {
	chunk := func(kind trace.Kind, at time.Duration) trace.Record {
		return trace.Record{Kind: kind, Flags: trace.Started, Number: 7, Seq: 3, Submitted: at, Started: at, Ended: at + second/2}
	}
	nodeWithChunks := func(rank int, records ...trace.Record) *Node {
		n := nodeWith(rank, 0)
		n.Records, n.Tracks = records, []trace.Track{{Peer: fmt.Sprint("n", 1-rank), Tag: 1}}
		return n
	}
	// n0's chunk is refused twice, and only the second refusal is recorded there. n1 has a flow of the same number.
	const out, in = trace.KindChunkOut, trace.KindChunkIn
	n0 := nodeWithChunks(0, chunk(out, second), chunk(out, 3*second), chunk(out, 5*second), chunk(in, 4*second))
	n1 := nodeWithChunks(1, chunk(in, 3*second), chunk(in, 5*second), chunk(out, 4*second))

	var written bytes.Buffer
	var result struct {
		TraceEvents []struct {
			Phase string  `json:"ph"`
			At    float64 `json:"ts"`
		}
	}
	if err := New(zero, []*Node{n0, n1}).WriteChrome(&written); err != nil || json.Unmarshal(written.Bytes(), &result) != nil {
		t.Fatal(err, written.String())
	}
	var arrows []string
	for i, head := range result.TraceEvents {
		if head.Phase == "f" {
			tail := result.TraceEvents[i-1]
			arrows = append(arrows, fmt.Sprintf("%.1f to %.1f", tail.At/1e6, head.At/1e6))
		}
	}
	if got := strings.Join(arrows, ", "); got != "4.0 to 4.5, 3.0 to 3.5, 5.0 to 5.5" {
		t.Fatal(got)
	}
}

func TestMergingCorrectsTheClockOfEachHostAndKeepsProcessesApart(t *testing.T) {
	folder := t.TempDir()
	write := func(name, text string) string {
		if err := os.WriteFile(filepath.Join(folder, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return filepath.Join(folder, name)
	}
	op := trace.Record{Operation: trace.Send, Submitted: 2 * second, Started: 2 * second, Ended: 3 * second}
	var ours, merged bytes.Buffer
	if err := New(zero, []*Node{nodeWith(0, 0, op), nodeWith(1, 5*second, op), nodeWith(2, -7*second, op)}).WriteChrome(&ours); err != nil {
		t.Fatal(err)
	}
	// Each marks the moment of that send by its own time of day: from a base, or as older releases did, from 1970.
	const mark = `"traceEvents": [{"ph": "X", "name": "send", "pid": 1, "tid": 1, "dur": 1, "ts": %s}]`
	paths := []string{
		write("by host.json", "\ufeff"+fmt.Sprintf(`{"host_name": "n1", `+mark+`, "baseTimeNanoseconds": 1799999999000000000}`, "8000000.000")),
		write("by rank.json", fmt.Sprintf(`{"distributedInfo": {"rank": 2}, `+mark+`}`, "1799999995000000")),
		write(TraceFile, ours.String()),
	}
	var result struct{ TraceEvents []event }
	if err := Merge(&merged, paths); err != nil || json.Unmarshal(merged.Bytes(), &result) != nil {
		t.Fatal(err, merged.String())
	}
	processes := map[int]bool{}
	for _, e := range result.TraceEvents {
		if e.Name == "send" && e.At == 2e6 {
			processes[e.Process] = true
		}
	}
	if len(processes) != 5 {
		t.Fatal(merged.String())
	}
	for text, cause := range map[string]string{"": "not a trace", "{}": "no traceEvents", `{"traceEvents": [7]}`: "event 0", `{"traceEvents": [null]}`: "event 0"} {
		if err := Merge(&merged, []string{paths[2], write("bad.json", text)}); err == nil || !strings.Contains(err.Error(), "bad.json: ") || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
