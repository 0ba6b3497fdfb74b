package link

import (
	"bytes"
	"net/netip"
	"reflect"
	"testing"

	"p2pd/internal/stripe"
)

var exampleHello = hello{
	minVersion: 2, maxVersion: 2, node: "a", incarnation: 2, bundle: 3, peerNode: "b", peerBundle: 4, tag: 5, generation: 6, plaintext: true,
	addresses: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:7460"), netip.MustParseAddrPort("[2001:db8::1]:1")}, verdict: refused, reason: "why", release: "1.2.3",
	purpose: forLeg, token: 7, target: "c", reverse: true, relay: "d",
	ends: []netip.AddrPort{netip.MustParseAddrPort("10.0.0.2:3"), netip.MustParseAddrPort("192.0.2.4:5")}, translated: true, undialable: true,
}

func TestAHelloIsReadWholeOrNotAtAll(t *testing.T) {
	encoded := exampleHello.encode()
	for cut := 4; cut <= len(encoded); cut++ {
		got, err := readHello(bytes.NewReader(append([]byte{byte(cut - 4), 0, 0, 0}, encoded[4:cut]...)))
		if whole := cut == len(encoded); (err == nil) != whole || whole && !reflect.DeepEqual(got, exampleHello) {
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
	check(chunkHeader{Key{Flow: 1, Index: 2}, 3, 4, 5, true, false}.encode(nil), chunkHeaderSize, func(p []byte) error { _, err := parseChunkHeader(p); return err })
	check(chunkTrailer{true, 5}.encode(nil), chunkTrailerSize, func(p []byte) error { _, err := parseChunkTrailer(p); return err })
	check(receipt{missed, 2, true}.encode(nil), receiptSize, func(p []byte) error { _, err := parseReceipt(p); return err })
}

func FuzzFrames(f *testing.F) {
	f.Add(exampleHello.encode())
	f.Add(appendSegment(nil, stripe.Segment{Seq: 1, Ack: 2, Data: []byte("x")}, []heldReceipt{{tag: 1, number: 2}}))
	f.Add(chunkHeader{length: 1}.encode(nil))
	f.Add(receipt{kind: pulse}.encode(nil))
	f.Fuzz(func(t *testing.T, p []byte) {
		if h, err := readHello(bytes.NewReader(p)); err == nil {
			if again, err := readHello(bytes.NewReader(h.encode())); err != nil || !reflect.DeepEqual(h, again) {
				t.Fatalf("%+v came back as %+v, %v", h, again, err)
			}
		}
		segment, receipts, err := (&segmentReader{from: bytes.NewReader(p)}).next()
		if err == nil && (len(segment.Data) > stripe.MaxSegment || len(receipts) > maxTag || segmentSize(segment, receipts) > len(p)) {
			t.Fatalf("a segment of %d bytes and %d receipts passed", len(segment.Data), len(receipts))
		}
		if h, err := parseChunkHeader(p); err == nil && (h.length <= 0 || h.length > 8<<20) {
			t.Fatalf("a chunk of %d bytes passed", h.length)
		}
		if r, err := parseReceipt(p); err == nil && r.kind > noMemory {
			t.Fatalf("receipt %d passed", r.kind)
		}
		_, _ = parseChunkTrailer(p)
	})
}
