package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"slices"

	"p2pd/client"
)

const (
	elementSize = 4
	// tileLength is in elements. It is longer than any block that the codec sees, and prime, so that a misplaced chunk shows.
	tileLength = 1_048_573
)

var errWrongData = errors.New("wrong data arrived")

// memory hands out ordinary or shared memory.
type memory struct {
	shared bool
	held   []*client.Shared
}

// alloc returns zeroed memory whose pages exist, so that no round pays for them.
func (m *memory) alloc(size int) ([]byte, error) {
	if !m.shared {
		data := make([]byte, size)
		for i := 0; i < size; i += 4096 {
			data[i] = 0
		}
		return data, nil
	}

	block, err := client.Alloc(size)
	if err != nil {
		return nil, err
	}
	m.held = append(m.held, block)
	clear(block.Bytes())
	return block.Bytes(), nil
}

func (m *memory) free() error {
	var err error
	for _, block := range m.held {
		err = errors.Join(err, block.Close())
	}
	m.held = nil
	return err
}

// A tile is repeated to fill a tensor, since drawing a gibibyte takes longer than sending it.
type tile []byte

func newTile(size int, element func() uint32) tile {
	var t tile
	for range min(size/elementSize, tileLength) {
		t = binary.LittleEndian.AppendUint32(t, element())
	}
	return t
}

func (t tile) fill(data []byte) {
	for part := range slices.Chunk(data, len(t)) {
		copy(part, t)
	}
}

func (t tile) check(data []byte) error {
	for part := range slices.Chunk(data, len(t)) {
		if !bytes.HasPrefix(t, part) {
			return errWrongData
		}
	}
	return nil
}

func seeded(seed int) *rand.Rand {
	return rand.New(rand.NewPCG(uint64(seed), 0)) //nolint:gosec // every rank must draw the same numbers
}

func randomBits(size int) tile {
	return newTile(size, seeded(0).Uint32)
}

// addends returns the sum of the float32 values of the ranks from first up to end, which is exact for up to 4.
// Spread exponents defeat compression.
func addends(size, first, end int) tile {
	exponents := seeded(0)
	var mantissas []*rand.Rand
	for rank := first; rank < end; rank++ {
		mantissas = append(mantissas, seeded(1+rank))
	}

	return newTile(size, func() uint32 {
		sum := 0
		for _, source := range mantissas {
			sum += source.IntN(1<<23) - 1<<22
		}
		exponent := exponents.IntN(229) - 126
		return math.Float32bits(float32(math.Ldexp(float64(sum), exponent)))
	})
}

func float32s(data []byte) client.Tensor {
	return client.Tensor{DType: "float32", Shape: []int64{int64(len(data) / elementSize)}, Data: data}
}
