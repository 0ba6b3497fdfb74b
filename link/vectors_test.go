package link

import (
	"bytes"
	"reflect"
	"testing"
	"time"

	"p2pd/internal/stripe"
	"p2pd/internal/vectors"
)

func TestVersion2IsWrittenAndReadAsItWas(t *testing.T) {
	if got, err := readHello(bytes.NewReader(vectors.Check(t, "hello", exampleHello.encode()))); err != nil || !reflect.DeepEqual(got, exampleHello) {
		t.Error(got, err)
	}
	if got, err := readSignal(bytes.NewReader(vectors.Check(t, "signal", exampleSignal.encode()))); err != nil || !reflect.DeepEqual(got, exampleSignal) {
		t.Error(got, err)
	}
	header, trailer := chunkHeader{Key{Flow: 1, Index: 2}, 3, 4, 5, false, true}, chunkTrailer{true, 5}
	if got, err := parseChunkHeader(vectors.Check(t, "chunk header", header.encode(nil))); err != nil || got != header {
		t.Error(got, err)
	}
	if got, err := parseChunkTrailer(vectors.Check(t, "chunk trailer", trailer.encode(nil))); err != nil || got != trailer {
		t.Error(got, err)
	}
	answer := receipt{kind: missed, number: 2, strained: true}
	if got, err := parseReceipt(vectors.Check(t, "receipt", answer.encode(nil))); err != nil || got != answer {
		t.Error(got, err)
	}
	segment := stripe.Segment{Seq: 1, Ack: 2, More: true, Data: []byte("xyz")}
	held := []heldReceipt{{tag: 3, generation: 4, number: 5, held: 6 * time.Microsecond, strained: true}}
	in := segmentReader{from: bytes.NewReader(vectors.Check(t, "segment", appendSegment(nil, segment, held)))}
	if got, receipts, err := in.next(); err != nil || !reflect.DeepEqual(got, segment) || !reflect.DeepEqual(receipts, held) {
		t.Error(got, receipts, err)
	}
	id := &Endpoint{config: Config{Cluster: "c"}}
	if err := id.SetKeys([][]byte{bytes.Repeat([]byte{7}, keySize)}); err != nil {
		t.Fatal(err)
	}
	vectors.Check(t, "public key of 32 sevens in cluster c", id.identity.Load().accepted[0])
}
