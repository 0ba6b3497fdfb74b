package link

import (
	"bytes"
	"net/netip"
	"reflect"
	"testing"

	"p2pd/internal/stripe"
)

var exampleHello = hello{
	minVersion: 1, maxVersion: 1, node: "a", incarnation: 2, bundle: 3, peerNode: "b", peerBundle: 4, tag: 5, generation: 6, plaintext: true,
	addresses: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:7460"), netip.MustParseAddrPort("[2001:db8::1]:1")}, verdict: refused, reason: "why",
}

func TestAHelloIsReadWholeOrNotAtAll(t *testing.T) {
	encoded := exampleHello.encode()
	for cut := 4; cut <= len(encoded); cut++ {
		got, err := readHello(bytes.NewReader(append([]byte{byte(cut - 4), 0, 0, 0}, encoded[4:cut]...)))
		const release = 4 // its length, which an earlier build does not send
		if whole := cut >= len(encoded)-release; (err == nil) != whole || whole && !reflect.DeepEqual(got, exampleHello) {
			t.Fatalf("cut at %d gave %+v, %v", cut, got, err)
		}
	}
}

func TestEveryFlippedBitInADataFrameIsNoticed(t *testing.T) {
	check := func(encoded []byte, size int, parse func([]byte) error) {
		if len(encoded) != size || parse(encoded) != nil {
			t.Fatalf("%x is not a good frame of %d bytes", encoded, size)
		}
		for bit := range 8 * size {
			flipped := bytes.Clone(encoded)
			if flipped[bit/8] ^= 1 << (bit % 8); parse(flipped) == nil || parse(encoded[:bit/8]) == nil {
				t.Fatalf("%x passed with bit %d flipped, or cut there", encoded, bit)
			}
		}
	}
	check(chunkHeader{Key{Flow: 1, Index: 2}, 3, 4, true}.encode(nil), chunkHeaderSize, func(p []byte) error { _, err := parseChunkHeader(p); return err })
	check(chunkTrailer{true, 5}.encode(nil), chunkTrailerSize, func(p []byte) error { _, err := parseChunkTrailer(p); return err })
	check(missed.encode(nil), receiptSize, func(p []byte) error { _, err := parseReceipt(p); return err })
}

func FuzzFrames(f *testing.F) {
	f.Add(exampleHello.encode())
	f.Add(appendSegmentHeader(nil, stripe.Segment{Seq: 1, Ack: 2, Data: []byte("x")}))
	f.Add(chunkHeader{length: 1}.encode(nil))
	f.Add(pulse.encode(nil))
	f.Fuzz(func(t *testing.T, p []byte) {
		if h, err := readHello(bytes.NewReader(p)); err == nil {
			if again, err := readHello(bytes.NewReader(h.encode())); err != nil || !reflect.DeepEqual(h, again) {
				t.Fatalf("%+v came back as %+v, %v", h, again, err)
			}
		}
		if _, length, err := parseSegmentHeader(p); err == nil && (length < 0 || length > stripe.MaxSegment) {
			t.Fatalf("a segment of %d bytes passed", length)
		}
		if h, err := parseChunkHeader(p); err == nil && (h.length <= 0 || h.length > 8<<20) {
			t.Fatalf("a chunk of %d bytes passed", h.length)
		}
		if kind, err := parseReceipt(p); err == nil && kind&^strainedFlag > garbled {
			t.Fatalf("receipt %d passed", kind)
		}
		_, _ = parseChunkTrailer(p)
	})
}
