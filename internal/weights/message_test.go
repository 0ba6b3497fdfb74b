package weights

import (
	"encoding/json"
	"reflect"
	"testing"

	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

var (
	exampleMessage  = message{kindWant, firstTransfer + 1, 2, 3, true, []wanted{{4, noPiece}, {5, 6}}}
	exampleManifest = manifest{Key{"s", "n"}, 1, []part{
		{proto.Draft{Node: "a", ID: 2}, []proto.Entry{{Name: "w", DType: "int8", Shape: []int64{2}, Size: 1, Start: []int64{0}, Extent: []int64{1}}}, nil, make([]byte, hashSize)},
		{proto.Draft{Node: "b", ID: 3}, []proto.Entry{{Name: "w", DType: "int8", Shape: []int64{2}, Size: 1, Start: []int64{1}, Extent: []int64{1}}}, nil, make([]byte, hashSize)},
	}, nil}
)

func TestVersion1IsWrittenAndReadAsItWas(t *testing.T) {
	encoded := vectors.Check(t, "store want", exampleMessage.encode())
	for cut := range len(encoded) + 1 {
		if got, err := parseMessage(encoded[:cut]); (err == nil) != (cut == len(encoded)) || err == nil && !reflect.DeepEqual(got, exampleMessage) {
			t.Errorf("cut at %d gave %+v, %v", cut, got, err)
		}
	}
	var got manifest
	if encoded, _ = json.Marshal(exampleManifest); json.Unmarshal(vectors.Check(t, "store manifest", encoded), &got) != nil || !reflect.DeepEqual(got, exampleManifest) {
		t.Errorf("%+v", got)
	}
}

func FuzzManifest(f *testing.F) {
	encoded, _ := json.Marshal(exampleManifest)
	f.Add(encoded)
	f.Add(exampleMessage.encode())
	f.Fuzz(func(t *testing.T, encoded []byte) {
		_, _ = parseMessage(encoded)
		var m manifest
		if json.Unmarshal(encoded, &m) != nil {
			return
		}
		l, err := m.index()
		if err != nil {
			return
		}
		r := &replica{layout: l}
		for _, size := range l.sizes {
			r.pieces = append(r.pieces, piece{memory: make([]byte, size)})
		}
		if v, err := new(Store).view(r, proto.StoreRequest{}); err == nil && v.Move(make([]byte, v.Size()), 0) != nil {
			t.Fatal("what passed cannot be read")
		}
	})
}
