package chunk

import (
	"os"
	"slices"
	"testing"
)

// benchSize is far more than a core's own caches hold.
const benchSize = 64 << 20

// benchEach runs a benchmark on the blocks of each kind of data. P2PD_BENCH_BFLOAT16 may name a file of real weights.
func benchEach(b *testing.B, run func(b *testing.B, blocks, encoded [][]byte)) {
	for _, name := range []string{"bfloat16", "float32", "difference", "random"} {
		b.Run(name, func(b *testing.B) {
			var data []byte
			if path := os.Getenv("P2PD_BENCH_BFLOAT16"); name == "bfloat16" && path != "" {
				var err error
				if data, err = os.ReadFile(path); err != nil {
					b.Fatal(err)
				}
			} else {
				data = kindNamed(name).make(benchSize)
			}
			blocks := slices.Collect(slices.Chunk(data, BlockSize))
			encoded, size := make([][]byte, len(blocks)), 0
			for i, block := range blocks {
				encoded[i] = Encode(nil, block)
				size += len(encoded[i])
			}
			b.SetBytes(int64(len(data)))
			run(b, blocks, encoded)
			b.ReportMetric(float64(size)/float64(len(data)), "ratio")
		})
	}
}

func BenchmarkEncode(b *testing.B) {
	benchEach(b, func(b *testing.B, blocks, _ [][]byte) {
		dst := make([]byte, 0, BlockSize+MaxOverhead)
		for b.Loop() {
			for _, block := range blocks {
				Encode(dst, block)
			}
		}
	})
}

func BenchmarkDecode(b *testing.B) {
	benchEach(b, func(b *testing.B, blocks, encoded [][]byte) {
		for b.Loop() {
			for i, block := range blocks {
				if err := Decode(block, encoded[i]); err != nil {
					b.Fatal(err)
				}
			}
		}
	})
}

func BenchmarkCompressible(b *testing.B) {
	const size = 1 << 20
	data := noise(benchSize)
	for at := 0; b.Loop(); at = (at + size) % len(data) {
		Compressible(data[at : at+size])
	}
}
