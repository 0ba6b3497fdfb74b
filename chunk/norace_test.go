//go:build !race

// The race detector makes pools drop their contents, and would rightly object to the scribbling.

package chunk

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
)

func TestSteadyUseAllocatesNothing(t *testing.T) {
	// A pool forgets its contents when the number of processors changes, as AllocsPerRun would make it.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	dst, decoded := make([]byte, 0, BlockSize+MaxOverhead), make([]byte, BlockSize)
	for _, kind := range kinds {
		block := kind.make(BlockSize)
		use := func() {
			Compressible(block)
			if err := Decode(decoded, Encode(dst, block)); err != nil {
				t.Fatal(err)
			}
		}
		for range 8 { // zstd takes turns among tables that each grow on first use
			use()
		}
		if allocations := testing.AllocsPerRun(2, use); allocations != 0 {
			t.Errorf("%s takes %v allocations", kind.name, allocations)
		}
	}
}

func TestABlockThatChangesMeanwhileDoesNoHarm(t *testing.T) {
	const size = 64 << 10
	var versions [][]byte
	for _, kind := range kinds {
		versions = append(versions, kind.make(size))
	}
	shared, private := make([]byte, size), make([]byte, size)
	var done atomic.Bool
	var scribbler sync.WaitGroup
	scribbler.Go(func() {
		for i := 0; !done.Load(); i++ {
			copy(shared, versions[i%len(versions)])
		}
	})
	defer scribbler.Wait()
	defer done.Store(true)

	for range 100 {
		Compressible(shared)
		encoded := Encode(nil, shared)
		if err := Decode(private, encoded); err != nil {
			t.Fatal(err)
		}
		if err := Decode(shared, encoded); err != nil && !errors.Is(err, errChecksum) {
			t.Fatal(err)
		}
	}
}
