package profile

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"testing"
	"time"
	"unicode/utf8"

	"p2pd/internal/spanbuf"
	"p2pd/internal/trace"
)

type drawnSpan struct {
	Cat, Name string
	Tid       int
	Ts, Dur   float64
	Args      map[string]any
}

// draw takes spans through a recording and the wire to a trace.
func draw(t *testing.T, spans []spanbuf.Span) (drawn []drawnSpan) {
	t.Helper()
	tracker := trace.Counting()
	recording := tracker.Record(1<<20, true)
	for _, s := range spans {
		tracker.AddSpan(trace.Process{Program: "train", PID: 7}, s)
	}
	n := &Node{Cut: recording.Cut()}
	n.Records = trace.Parse(nil, trace.Append(nil, recording.Read(n.First, n.End)...))

	var out bytes.Buffer
	var file struct{ TraceEvents []drawnSpan }
	err := New(time.Now(), []*Node{n}).WriteChrome(&out)
	if err != nil || !utf8.Valid(out.Bytes()) || json.Unmarshal(out.Bytes(), &file) != nil {
		t.Fatal(err, out.String())
	}
	for _, e := range file.TraceEvents {
		if e.Cat == "span" {
			drawn = append(drawn, e)
		}
	}
	return drawn
}

func TestSpansOnOneThreadNestOrLieApart(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	spans := make([]spanbuf.Span, 500)
	for i := range spans {
		spans[i].Start = time.Duration(1+random.IntN(1000)) * time.Microsecond
		spans[i].End = spans[i].Start + time.Duration(random.IntN(2)*400+random.IntN(20))*time.Microsecond
	}
	drawn := draw(t, spans)
	if len(drawn) != len(spans) {
		t.Fatal(len(drawn))
	}
	const rounding = 0.01
	for i, a := range drawn {
		for _, b := range drawn[i+1:] {
			if a.Tid == b.Tid && b.Ts+rounding < a.Ts+a.Dur && b.Ts+b.Dur > a.Ts+a.Dur+rounding {
				t.Fatalf("%+v outlasts %+v", b, a)
			}
		}
	}
}

func TestSpansThatFindNoLineAreMarkedAtTheirEnds(t *testing.T) {
	const count, length = 1000, 10 * time.Millisecond
	for shape, endStep := range map[string]time.Duration{"staggered": time.Microsecond, "nested": -time.Microsecond} {
		spans := make([]spanbuf.Span, count)
		for i := range spans {
			spans[i].Start = time.Duration(1+i) * time.Microsecond
			spans[i].End = length + time.Duration(i)*endStep
		}

		drawn := draw(t, spans)
		threads, bars := map[int]bool{}, 0
		for i, s := range drawn {
			threads[s.Tid] = true
			if s.Dur > 0 {
				bars++
			} else if s.Args["span_seconds"] != (spans[i].End - spans[i].Start).Seconds() {
				t.Fatalf("%s: span %d is drawn as %+v", shape, i, s)
			}
		}
		if len(drawn) != count || bars != maxLines || len(threads) > maxLines+1 {
			t.Errorf("%s: %d are drawn, %d as bars, on %d threads", shape, len(drawn), bars, len(threads))
		}
	}
}

func TestArgsThatAreNoObjectAreShownAsText(t *testing.T) {
	for args, want := range map[string]string{
		`{"text": "` + "\xff" + `"}`: "\uFFFD",
		`{"cut": "sho`:               `{"cut": "sho`,
		`{}, "name": {}`:             `{}, "name": {}`,
		`[1]`:                        `[1]`,
	} {
		drawn := draw(t, []spanbuf.Span{{Start: 5, End: 9, Row: []byte("\xff"), Name: []byte("a\xffb"), Args: []byte(args)}})
		if drawn[0].Name != "a\uFFFDb" || drawn[0].Args["text"] != want {
			t.Errorf("%q gave %+v", args, drawn)
		}
	}
}

func TestSpansWithoutTheirTextOrTrackAreLeftOut(t *testing.T) {
	n := &Node{Cut: trace.Cut{Tracks: []trace.Track{{}}}, Records: []trace.Record{
		{Kind: trace.KindText},
		{Kind: trace.KindSpan, Seq: 73}, {Kind: trace.KindText},
		{Kind: trace.KindSpan, Seq: 2, Bytes: -1}, {Kind: trace.KindText},
		{Kind: trace.KindSpan, Track: 1},
		{Kind: trace.KindSpan, Track: -1},
		{Kind: trace.KindSpan, Seq: 72}, {Kind: trace.KindText},
	}}
	summaries := New(time.Now(), []*Node{n}).spanSummaries()
	if len(summaries) != 1 || len(summaries[0].Name) != 72 || summaries[0].Count != 1 {
		t.Fatal(summaries)
	}
}
