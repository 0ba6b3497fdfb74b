package stripe

import (
	"math"
	"slices"
	"testing"
	"time"
)

func TestAHeldReceiptNeverOvertakesOneThatSaysOtherwise(t *testing.T) {
	var r Receipts
	var now time.Time
	for i, step := range []struct {
		outcome  Outcome
		answered uint64
		atOnce   bool
	}{{Settled, 0, false}, {Refused, 0, true}, {Settled, 1, true}, {Settled, 2, false}} {
		_, atOnce := r.Add(now, step.outcome, false, step.answered)
		if atOnce != step.atOnce {
			t.Fatalf("chunk %d was answered at once: %v", i+1, atOnce)
		}
	}
	held, _ := r.Take(now.Add(time.Second))
	if held != (Receipt{Number: 4, Held: time.Second}) {
		t.Fatalf("it held %+v", held)
	}
}

func TestOneReceiptAnswersEarlierChunksAndItsHoldIsNotTheLinksFault(t *testing.T) {
	r := newRig(0)
	lane := r.wires[0].lane
	r.put(0, 2)
	r.Next(r.now, lane)
	r.Next(r.now, lane)

	receipt := Receipt{Number: 2, Outcome: Refused, Held: time.Second}
	results, err := r.Answer(r.now.Add(2*time.Second), lane, receipt, nil)
	want := []Result{{Key{1, 0}, Settled}, {Key{1, testChunk}, Refused}}
	if err != nil || !slices.Equal(results, want) || math.Abs(lane.Rate()/(2*testChunk)-1) > 0.01 {
		t.Fatalf("it gave back %v at %.0f bytes a second: %v", results, lane.Rate(), err)
	}

	results, err = r.Answer(r.now.Add(3*time.Second), lane, receipt, nil)
	if err != nil || len(results) > 0 {
		t.Fatalf("repeated, it gave back %v: %v", results, err)
	}
}

func TestNoChunkWaitsForAReceiptThatWasNotAskedFor(t *testing.T) {
	r := newRig(0)
	for i := range int64(maxUnasked) {
		r.Put(r.now, Chunk{Key: Key{1, i}, Data: testData[:1000]})
		attempt, ok := r.Next(r.now, r.wires[0].lane)
		if !ok || attempt.Prompt != (i == maxUnasked-1) {
			t.Fatalf("chunk %d was given to the link: %v, and asks for its receipt: %v", i, ok, attempt.Prompt)
		}
	}
}
