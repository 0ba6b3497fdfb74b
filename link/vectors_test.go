package link

import (
	"bytes"
	"reflect"
	"testing"

	"p2pd/internal/stripe"
	"p2pd/internal/vectors"
)

func TestVersion1IsWrittenAndReadAsItWas(t *testing.T) {
	if got, err := readHello(bytes.NewReader(vectors.Check(t, "hello", exampleHello.encode()))); err != nil || !reflect.DeepEqual(got, exampleHello) {
		t.Error(got, err)
	}
	header, trailer := chunkHeader{Key{Flow: 1, Index: 2}, 3, 4, false}, chunkTrailer{true, 5}
	if got, err := parseChunkHeader(vectors.Check(t, "chunk header", header.encode(nil))); err != nil || got != header {
		t.Error(got, err)
	}
	if got, err := parseChunkTrailer(vectors.Check(t, "chunk trailer", trailer.encode(nil))); err != nil || got != trailer {
		t.Error(got, err)
	}
	if got, err := parseReceipt(vectors.Check(t, "receipt", missed.encode(nil))); err != nil || got != missed {
		t.Error(got, err)
	}
	header.packed = true
	if got, err := parseChunkHeader(vectors.Check(t, "packed chunk header", header.encode(nil))); err != nil || got != header {
		t.Error(got, err)
	}
	if got, err := parseReceipt(vectors.Check(t, "strained receipt", (missed | strainedFlag).encode(nil))); err != nil || got != missed|strainedFlag {
		t.Error(got, err)
	}
	segment := stripe.Segment{Seq: 1, Ack: 2, More: true, Data: []byte("xyz")}
	if got, length, err := parseSegmentHeader(vectors.Check(t, "segment header", appendSegmentHeader(nil, segment))); err != nil || length != 3 || got.Ack != 2 {
		t.Error(got, err)
	}
	id := &Endpoint{config: Config{Cluster: "c"}}
	if err := id.SetKeys([][]byte{bytes.Repeat([]byte{7}, keySize)}); err != nil {
		t.Fatal(err)
	}
	vectors.Check(t, "public key of 32 sevens in cluster c", id.identity.Load().accepted[0])
}
