package proto

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"os"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"

	"p2pd/internal/wire"
)

type frame interface {
	Append([]byte) []byte
	Parse(*wire.Reader)
}

// examples are the frames of testdata/socket-v2.json, which the C library's tests read too.
var examples = map[string]frame{
	"hello":           &Hello{Magic, 2, 2},
	"map":             &Map{3, 1 << 33, UseRecvStaging},
	"unmap":           &Unmap{3},
	"join":            &Join{1, 2, 4, []byte("0123456789abcdef"), "jöb", "secret"},
	"store":           &Store{9, "{}"},
	"move":            &Move{9, 8, 3, 1 << 33, 4096, 8192},
	"release":         &Release{8},
	"leave":           &Leave{1},
	"send inline":     &Send{5, 1, 3, -7, 9, 4, Place{}, []byte("meta"), []byte("data"), 8},
	"send shared":     &Send{5, 1, 3, 7, 9, 1 << 33, Place{Shared, 3, 4096}, []byte("meta"), nil, 9},
	"recv":            &Recv{6, 1, AnySource, 7, 0, Place{}, nil, 0},
	"recv again":      &Recv{6, 1, 2, 7, 0, Place{}, nil, 9},
	"recv named":      &Recv{6, 1, 2, 7, 1 << 33, Place{Shared, 3, 4096}, []byte("meta"), 0},
	"map bounce":      &Map{4, BounceSize, UseBounce},
	"joined":          &Joined{1, Roster{1 << 40, 2, []string{"a", "bö"}, []string{"x", ""}}},
	"matched accept":  &Matched{6, 2, 9, 1 << 33, AwaitsAccept, []byte("meta"), nil, 0},
	"matched started": &Matched{6, 2, 9, 1 << 33, Started, nil, nil, 9},
	"accept":          &Accept{6, Place{Where: Staged}},
	"copied":          &Copied{6, 1 << 32},
	"delivered":       &Delivered{6},
	"cancel":          &Cancel{6, Mismatch, "why"},
	"status":          &Status{8, "jöb", true},
	"label":           &SetLabel{1, `{"description":"tp"}`},
	"bench":           &Bench{9, 3000, "b"},
	"meet":            &Meet{9, "b", "10.0.0.2:7461 [fd00::2]:7461"},
	"profile":         &Profile{9, `{"action":"stop"}`},
	"collective":      &Collective{7, 1, 2, Call{4, 1, 3, "int8", 1, 0, []int64{1, 2}}, []int64{3}, []int64{4}, Place{Where: Staged}, Place{Shared, 3, 4096}, Area{9, 1 << 33}, true, []byte("data"), false, true, Ranges{0, 8192}, Place{Shared, 4, 8192}},
	"succeeded":       &Succeeded{1, 2},
	"save":            &Save{7, []byte("data")},
	"saved":           &Saved{7},
	"rewind":          &Rewind{6},
	"doctor":          &Doctor{9},
	"pull":            &Pull{7},
	"push":            &Push{7, []byte("data")},
	"abstain":         &Abstain{1, 2, "why"},
	"stage":           &Stage{7, 2, []Copy{{1 << 32, 1 << 19, 4096, true}, {0, 100, 1 << 20, false}}},
	"result":          &Result{7, []byte("data"), true, 1 << 33},
	"welcome":         &Welcome{1, "a", 1000, 30000},
	"observe":         &Observe{true},
	"gone":            &Gone{1, Departure{2, true, "why"}},
	"parting":         &Parting{120000},
	"fatal":           &Fatal{"why"},
	"done":            &Done{5, PeerLost, "why", AtRank(2, "b")},
	"matched":         &Matched{6, 2, 9, 4, DataInline, []byte("meta"), []byte("data"), 8},
	"arrived":         &Arrived{6},
	"open":            &OpenStream{7, true, []byte("0123456789abcdef"), 1 << 40, "bö", -1, "python, pid 12", []byte("record")},
	"attach":          &Attach{7},
	"look":            &Look{7},
	"close":           &CloseStream{7},
	"met":             &Met{7, 4 << 20, "rank 3", []byte("record")},
	"enter":           &Enter{9, `{"job":"jöb"}`},
	"spans":           &Spans{11, 12, 13, "train.py"},
	"step":            &Step{10, 9, `{"action":"check"}`},
	"resume": &Resume{1, GroupRecord{
		"jöb", "secret", 1, []byte("0123456789abcdef"), Roster{1 << 40, 2, []string{"a", "bö"}, []string{"x", ""}}, Progress{3, 4, 2},
		[]PeerRecord{{0, 7, 6, Ledger{Ranges{0, 5}, Ranges{3, 4}}}}, []Departure{{0, true, "why"}},
	}},
}

func blank(like frame) frame { return reflect.New(reflect.TypeOf(like).Elem()).Interface().(frame) }

func TestFramesMatchTheSharedVectors(t *testing.T) {
	var vectors map[string]string
	text, err := os.ReadFile("../../testdata/socket-v2.json")
	err = errors.Join(err, json.Unmarshal(text, &vectors))
	maps.DeleteFunc(vectors, func(name, _ string) bool { return strings.HasPrefix(name, "description ") }) // only clients read those
	if err != nil || len(vectors) != len(examples) {
		t.Fatalf("%d vectors: %v", len(vectors), err)
	}
	for name, want := range examples {
		encoded := want.Append([]byte("before"))[len("before"):]
		if got := hex.EncodeToString(encoded); got != vectors[name] {
			t.Errorf("%s is %s, want %s", name, got, vectors[name])
		}
		_, body, _, _ := Next(encoded)
		for cut := range len(body) + 1 {
			got, r := blank(want), wire.NewReader(body[:cut])
			if got.Parse(&r); (r.Err() == nil) != (cut == len(body)) || cut == len(body) && !reflect.DeepEqual(got, want) {
				t.Errorf("%s cut at %d gave %+v, %v", name, cut, got, r.Err())
			}
		}
	}
}

func TestScannerCutsAStreamHoweverItArrives(t *testing.T) {
	sizes := []int{0, 10, readSize, 3, 5 * readSize, 1, 1}
	var stream []byte
	for i, size := range sizes {
		stream = Fatal{string(bytes.Repeat([]byte{byte(i)}, size))}.Append(stream)
	}
	for _, source := range []io.Reader{bytes.NewReader(stream), iotest.OneByteReader(bytes.NewReader(stream)), iotest.HalfReader(bytes.NewReader(stream))} {
		s := Scanner{Read: source.Read}
		for i, size := range sizes {
			if kind, body, err := s.Next(); err != nil || kind != KindFatal || !bytes.Equal(body[4:], bytes.Repeat([]byte{byte(i)}, size)) {
				t.Fatalf("frame %d: kind %d, %d bytes, %v", i, kind, len(body), err)
			}
		}
		if _, _, err := s.Next(); !errors.Is(err, io.EOF) {
			t.Fatalf("the end gave %v", err)
		}
	}
}

func TestATrickledFrameIsNotCopiedAgainForEachByte(t *testing.T) {
	stream := Fatal{string(make([]byte, 4*readSize))}.Append(nil)
	allocations := testing.AllocsPerRun(1, func() { _, _, _ = (&Scanner{Read: iotest.OneByteReader(bytes.NewReader(stream)).Read}).Next() })
	if allocations > 10 {
		t.Fatalf("%v allocations", allocations)
	}
}

func FuzzFrames(f *testing.F) {
	for _, example := range examples {
		f.Add(example.Append(nil))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		_, body, err := (&Scanner{Read: bytes.NewReader(stream).Read}).Next()
		if err != nil {
			return
		}
		for name, like := range examples {
			first, second, r := blank(like), blank(like), wire.NewReader(body)
			if first.Parse(&r); r.Err() != nil {
				continue
			}
			r = wire.NewReader(first.Append(nil)[lengthSize+1:])
			if second.Parse(&r); !reflect.DeepEqual(first, second) {
				t.Fatalf("%s: %+v came back as %+v", name, first, second)
			}
		}
	})
}
