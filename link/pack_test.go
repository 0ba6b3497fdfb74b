package link

import (
	"bytes"
	"crypto/subtle"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"p2pd/chunk"
)

// packedChunk is no multiple of a block, or of an element.
const packedChunk = 2*chunk.BlockSize + 1001

// skewed returns bytes of which every other one has only four values.
func skewed(size int, seed byte) []byte {
	p := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(p)
	for i := 1; i < size; i += 2 {
		p[i] &= 3
	}
	return p
}

// move returns what landed.
func (n *node) move(to *node, source, base []byte) []byte {
	n.t.Helper()
	target := make([]byte, len(source))
	to.lastTransfer++
	for offset := 0; offset < len(source); offset += packedChunk {
		c := Chunk{Key: Key{Flow: to.lastTransfer, Index: int64(offset)}, Data: source[offset:][:packedChunk], Behind: int64(len(source) - offset)}
		if base != nil {
			c.Base = base[offset:][:packedChunk]
		}
		to.Expect(n.config.Node, c.Key, target[offset:][:packedChunk])
		n.Put(to.config.Node, c)
	}
	for range len(source) / packedChunk {
		next(n.t, to.landed)
		next(n.t, n.sent)
	}
	return target
}

// hasSettled reports whether each transport has its share of the outgoing links. Until then some may close, and take their counts with them.
func (n *node) hasSettled() bool {
	counts := map[Transport]int{}
	for _, l := range n.Links() {
		if l.Role == Outgoing {
			counts[l.Transport]++
		}
	}
	share := n.config.Links / len(n.config.Transports)
	return !slices.ContainsFunc(n.config.Transports, func(transport Transport) bool { return counts[transport] != share })
}

func (n *node) outgoingBytes() (sent, saved int64) {
	for _, l := range n.Links() {
		if l.Role == Outgoing {
			sent, saved = sent+l.SentBytes, saved+l.SavedBytes
		}
	}
	return sent, saved
}

func TestCompressedChunksLandExactlyAndAreCountedAsOnTheWire(t *testing.T) {
	for name, config := range kindsOfBundle {
		t.Run(name, func(t *testing.T) {
			config.Compress = On
			a, b := startPair(t, config)
			await(t, "the links to settle", func() bool {
				a.begin(b, 8)()
				return a.hasSettled()
			})
			sentBefore, _ := a.outgoingBytes()
			if s := a.Savings(); s != (Savings{}) {
				t.Fatalf("random bytes went through the codec: %+v", s)
			}
			source := skewed(8*packedChunk, 1)
			if !bytes.Equal(a.move(b, source, nil), source) {
				t.Fatal("the bytes differ")
			}
			sent, saved := a.outgoingBytes()
			sent -= sentBefore
			s := a.Savings()
			if s.Original < int64(len(source)) || s.Saved < s.Original/3 || saved == 0 || sent+saved < int64(len(source)) {
				t.Fatalf("%+v in all, and the links sent %d and saved %d", s, sent, saved)
			}
		})
	}
}

func TestAChunkWithABaseLandsAsTheirDifferenceEvenWithCompressionOff(t *testing.T) {
	a, b := startPair(t, Config{Compress: Off})
	base := skewed(4*packedChunk, 1)
	if a.move(b, base, nil); a.Savings().Original > 0 {
		t.Fatal("it compressed")
	}
	source := slices.Clone(base)
	for i := 0; i < len(source); i += 97 {
		source[i]++
	}
	landed := a.move(b, source, base)
	if subtle.XORBytes(landed, landed, base); !bytes.Equal(landed, source) {
		t.Fatal("the bytes differ")
	}
	if s := a.Savings(); s.Saved < s.Original*9/10 || s.Original == 0 {
		t.Fatalf("%+v", s)
	}
}

func TestAPeerThatIsOffAsksForNoCompression(t *testing.T) {
	a, b := startNode(t, "a", Config{}), startNode(t, "b", Config{Compress: Off})
	(&proxy{}).between(a, b)
	a.move(b, skewed(4*packedChunk, 1), nil)
	a.eachBundle(func(b *bundle) {
		if !b.peerStrained {
			t.Error("the sender has not heard")
		}
	})
}

func TestACompressedChunkThatIsCorruptedOnAPlainLinkIsSentAgain(t *testing.T) {
	a, b := startPair(t, Config{Links: 2, Plaintext: true, Compress: On})
	var seen, flips atomic.Int64
	(&proxy{alter: func(piece []byte) {
		if len(piece) > 16<<10 && seen.Add(1)%40 == 0 && flips.Add(1) <= 3 {
			piece[len(piece)/2] ^= 4
		}
	}}).between(a, b)
	for source := skewed(8*packedChunk, 1); flips.Load() <= 3; {
		if !bytes.Equal(a.move(b, source, nil), source) {
			t.Fatal("the bytes differ")
		}
	}
}

func TestMemoryThatIsTakenBackMidwayIsNotTouchedByTheCodec(t *testing.T) {
	for name, config := range kindsOfBundle {
		t.Run(name, func(t *testing.T) {
			config.Compress, config.Links = On, 1
			a, b := startPair(t, config)
			small := skewed(packedChunk, 2)
			for round := range 4 {
				source, target := skewed(chunk.MaxSize, 1), make([]byte, chunk.MaxSize)
				key := Key{Flow: 1000 + uint64(round)}
				b.Expect("a", key, target)
				a.Put("b", Chunk{Key: key, Data: source})
				await(t, "the chunk to begin", func() bool {
					return slices.ContainsFunc(a.Links(), func(l Info) bool { return l.Role == Outgoing && l.Queued == 0 })
				})
				if round%2 == 0 {
					a.Recall("b", key)
					clear(source) // the race detector sees any later read
				}
				b.Revoke("a", key)
				clear(target)
				a.Recall("b", key)
				got := a.moveAfter(b, key, small)
				if !bytes.Equal(got, small) || slices.ContainsFunc(target, func(v byte) bool { return v != 0 }) {
					t.Fatal("the next chunk differs, or memory was written after it was revoked")
				}
			}
		})
	}
}

// moveAfter is move for one chunk, which ignores late events of an earlier one.
func (n *node) moveAfter(to *node, earlier Key, source []byte) []byte {
	key, target := Key{Flow: earlier.Flow, Index: 1}, make([]byte, len(source))
	to.Expect(n.config.Node, key, target)
	n.Put(to.config.Node, Chunk{Key: key, Data: source})
	for next(n.t, to.landed) != key {
	}
	for next(n.t, n.sent) != key {
	}
	return target
}
