package client

import "testing"

func FuzzDescriptions(f *testing.F) {
	f.Add([]byte(`{"batch":true,"tensors":[["w","torch","float32",[2,3],24],["b","","mystery",[],1]]}`), uint16(25))
	f.Add([]byte(`{"batch":false,"tensors":[["","","int8",[4294967296,4294967296],0]]}`), uint16(0))
	f.Fuzz(func(t *testing.T, meta []byte, size uint16) {
		if d, err := parseDescription(meta, int64(size)); err == nil && join(d.allocate()).size != int64(size) {
			t.Fatalf("%s passed for %d bytes", meta, size)
		}
	})
}
