package weights

import (
	"encoding/json"
	"reflect"
	"testing"

	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

var (
	exampleManifest = manifest{Key{"s", "n"}, 1, []part{
		{proto.Draft{Node: "a", ID: 2}, []proto.Entry{{Name: "w", DType: "int8", Shape: []int64{2}, Size: 1, Start: []int64{0}, Extent: []int64{1}}}, nil, make([]byte, hashSize)},
		{proto.Draft{Node: "b", ID: 3}, []proto.Entry{{Name: "w", DType: "int8", Shape: []int64{2}, Size: 1, Start: []int64{1}, Extent: []int64{1}}}, nil, make([]byte, hashSize)},
	}, nil, ""}
)

func TestAManifestMatchesItsVector(t *testing.T) {
	encoded, _ := json.Marshal(exampleManifest)
	var got manifest
	err := json.Unmarshal(vectors.Check(t, "store manifest", encoded), &got)
	if err != nil || !reflect.DeepEqual(got, exampleManifest) {
		t.Errorf("%+v, %v", got, err)
	}
}

func FuzzManifest(f *testing.F) {
	encoded, _ := json.Marshal(exampleManifest)
	f.Add(encoded)
	f.Fuzz(func(t *testing.T, encoded []byte) {
		var m manifest
		if json.Unmarshal(encoded, &m) != nil {
			return
		}
		l, err := m.index()
		if err != nil {
			return
		}
		var pieces [][]byte
		for _, size := range l.sizes {
			pieces = append(pieces, make([]byte, size))
		}
		v, err := viewOf(l, pieces)
		if err == nil && v.Move(make([]byte, v.Size()), 0) != nil {
			t.Fatal("what passed cannot be read")
		}
	})
}
