package chunk_test

import (
	"fmt"
	"math"
	"testing"

	"pgregory.net/rapid"

	"p2pd/chunk"
	"p2pd/internal/seeded"
)

func TestChunksAreEqualBoundedAndCoverTheWhole(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		limits := chunk.Limits{Min: rapid.Int64Range(chunk.Align, chunk.MaxSize/2).Draw(t, "min")}
		limits.Max = rapid.Int64Range(min(2*(limits.Min+chunk.Align), chunk.MaxSize), chunk.MaxSize).Draw(t, "max")
		if err := limits.Validate(); err != nil {
			t.Fatal(err)
		}
		size := rapid.OneOf(rapid.Int64Range(0, 4*limits.Max), rapid.Int64Range(1<<32-limits.Max, 1<<33)).Draw(t, "size")
		links := rapid.IntRange(1, 64).Draw(t, "links")
		plan := chunk.Split(size, links, limits)
		var end, shortest, longest int64 = 0, math.MaxInt64, 0
		for i := range plan.Count {
			offset, length := plan.Chunk(i)
			if offset != end || offset%chunk.Align != 0 {
				t.Fatalf("chunk %d starts at %d, after one that ended at %d", i, offset, end)
			}
			end, shortest, longest = end+length, min(shortest, length), max(longest, length)
		}
		if end != size || !plan.Valid() || size > 0 && (longest-shortest > chunk.Align || longest > limits.Max || shortest < min(size, limits.Min)) {
			t.Fatalf("%+v covers %d bytes with chunks of %d to %d", plan, end, shortest, longest)
		}
		if roomForMore := size/(plan.Count+1) >= limits.Min+chunk.Align; roomForMore && plan.Count%int64(links) != 0 {
			t.Fatalf("%d chunks do not divide among %d links", plan.Count, links)
		}
	})
}

func TestImpossibleLimitsAndPlansAreRefused(t *testing.T) {
	for _, limits := range []chunk.Limits{{Min: 0, Max: 1 << 20}, {Min: 1 << 20, Max: 1 << 20}, {Min: 5000, Max: 10000}, {Min: 1 << 20, Max: 1 << 30}, {Min: math.MaxInt64, Max: 1 << 20}} {
		if limits.Validate() == nil {
			t.Errorf("%+v was accepted", limits)
		}
	}
	for _, plan := range []chunk.Plan{{Size: -1, Count: 0}, {Size: 0, Count: 1}, {Size: 1, Count: 0}, {Size: 4096, Count: 2}, {Size: 1 << 30, Count: 1}, {Size: math.MaxInt64, Count: -1}} {
		if plan.Valid() {
			t.Errorf("%+v was accepted", plan)
		}
	}
}

func ExampleSplit() {
	plan := chunk.Split(1_000_000, 4, chunk.Limits{Min: 128 << 10, Max: 1 << 20})
	for i := range plan.Count {
		fmt.Println(plan.Chunk(i))
	}
	// Output:
	// 0 249856
	// 249856 249856
	// 499712 249856
	// 749568 250432
}
