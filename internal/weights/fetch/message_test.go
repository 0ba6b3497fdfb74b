package fetch

import (
	"reflect"
	"testing"

	"p2pd/internal/vectors"
	"p2pd/internal/wire"
)

func checkCodec[M interface{ Append(wire.Writer) wire.Writer }](t *testing.T, name string, m M, parse func([]byte) (M, error)) {
	encoded := vectors.Check(t, name, m.Append(nil))
	for cut := range encoded {
		if _, err := parse(encoded[:cut]); err == nil {
			t.Errorf("%s was read from its first %d bytes", name, cut)
		}
	}
	got, err := parse(encoded)
	if err != nil || !reflect.DeepEqual(got, m) {
		t.Errorf("%s was read as %+v, %v", name, got, err)
	}
}

func TestMessagesMatchTheirVectorsAndAreRefusedWhenCut(t *testing.T) {
	checkCodec(t, "fetch request", request{version: 2, base: 3}, parseRequest)
	checkCodec(t, "fetch want", want{{4, NoPiece, false}, {5, 6, true}}, parseWant)
	checkCodec(t, "fetch status", status{measures{1 << 24, 1 << 20}, []int64{7}}, parseStatus)
}

// checkStable holds that whatever is accepted is read the same once it has been written.
func checkStable[M interface{ Append(wire.Writer) wire.Writer }](t *testing.T, data []byte, parse func([]byte) (M, error)) {
	m, err := parse(data)
	if err != nil {
		return
	}
	again, err := parse(m.Append(nil))
	if err != nil || !reflect.DeepEqual(again, m) {
		t.Errorf("%x was read as %+v", data, m)
	}
}

func FuzzLists(f *testing.F) {
	f.Add([]byte(want{{4, NoPiece, false}, {5, 6, true}}.Append(nil)))
	f.Add([]byte(status{measures{1 << 24, 1 << 20}, []int64{7}}.Append(nil)))
	f.Fuzz(func(t *testing.T, data []byte) {
		checkStable(t, data, parseWant)
		checkStable(t, data, parseStatus)
	})
}
