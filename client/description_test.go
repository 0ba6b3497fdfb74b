package client

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"os"
	"reflect"
	"testing"

	"p2pd/internal/proto"
)

var exampleDescriptions = map[string]struct {
	description
	size int64
}{
	"description single":     {description{false, []entry{{"", "torch", "bfloat16", []int64{4096, 1024}, 8 << 20}}}, 8 << 20},
	"description dict":       {description{true, []entry{{"wëight", "numpy", "float32", []int64{2, 3}, 24}, {"step", "", "int64", nil, 8}}}, 32},
	"description empty dict": {description{true, []entry{}}, 0},
}

func socketVector(t testing.TB, name string) []byte {
	var vectors map[string]string
	text, readErr := os.ReadFile("../testdata/socket-v2.json")
	parseErr := json.Unmarshal(text, &vectors)
	vector, hexErr := hex.DecodeString(vectors[name])
	if err := errors.Join(readErr, parseErr, hexErr); err != nil {
		t.Fatal(err)
	}
	return vector
}

func TestDescriptionsMatchTheSharedVectors(t *testing.T) {
	for name, want := range exampleDescriptions {
		vector := socketVector(t, name)
		encoded, err := want.encode()
		if err != nil || !bytes.Equal(encoded, vector) {
			t.Errorf("%s is %x, %v", name, encoded, err)
		}
		for cut := range len(vector) + 1 {
			got, err := parseDescription(vector[:cut], want.size)
			whole := cut == len(vector)
			if (err == nil) != whole || whole && !reflect.DeepEqual(got, want.description) {
				t.Errorf("%s cut at %d gave %+v, %v", name, cut, got, err)
			}
		}
	}

	long := socketVector(t, "description long")
	g, err := gatheringFor(proto.Matched{Size: 100_007, Meta: long})
	if !bytes.Equal(longForm(100_000), long) || err != nil || g.missing != 100_000 || g.size != 7 {
		t.Errorf("the long form is %x, and reads with %v", longForm(100_000), err)
	}
}

func FuzzDescriptions(f *testing.F) {
	f.Add(socketVector(f, "description dict"), uint16(32))
	f.Add(longForm(20), uint16(25))
	overflowing, _ := description{Entries: []entry{{"", "", "int8", []int64{1 << 32, 1 << 32}, 0}}}.encode()
	f.Add(overflowing, uint16(0))
	f.Fuzz(func(t *testing.T, meta []byte, size uint16) {
		d, err := parseDescription(meta, int64(size))
		if err == nil && join(d.allocate()).size != int64(size) {
			t.Fatalf("%x passed for %d bytes", meta, size)
		}
		g, _ := gatheringFor(proto.Matched{Size: int64(size), Meta: meta})
		if g != nil && (g.size < 0 || g.size+int64(len(g.description)) != int64(size)) {
			t.Fatalf("%x passed as the long form for %d bytes", meta, size)
		}
	})
}

func TestANestedStateFromPythonIsJustItsTensors(t *testing.T) {
	skeleton := entry{"(nested state)", `skeleton:{"dict":[["w",[{"tensor":"w.0"}]],["step",3]]}`, "uint8", []int64{0}, 0}
	meta, err := description{Batch: true, Entries: []entry{skeleton, plainEntry("w.0", 2)}}.encode()
	if err != nil {
		t.Fatal(err)
	}
	tensors, err := tensorsFor(meta, 2, nil, description{})
	if err != nil || len(tensors) != 1 || tensors[0].Name != "w.0" {
		t.Fatalf("got %v, %v, want only w.0", tensors, err)
	}
}
