package stripe

import (
	"testing"
	"time"
)

// replacements counts those of an hour of bulk data, in which the n-th probe takes delay(n) over a round trip of 1 ms.
func replacements(delay func(n uint64) time.Duration) (count int) {
	var o Overtaking
	var seq uint64
	start := time.Unix(1e9, 0)
	for now := start; now.Sub(start) < time.Hour; now = now.Add(10 * time.Millisecond) {
		if o.Replace(now) {
			count++
		}
		if o.Due(now) {
			seq++
			o.Probing(now, seq)
			o.Acknowledged(now, seq-1, time.Millisecond)
			o.Acknowledged(now.Add(time.Millisecond+delay(seq)), seq, time.Millisecond)
		}
	}
	return count
}

func TestAControlLinkIsReplacedOnlyWhileThatMayHelp(t *testing.T) {
	const queue = 10 * time.Millisecond
	slowIf := func(slow func(n uint64) bool) int {
		return replacements(func(n uint64) time.Duration {
			if slow(n) {
				return queue
			}
			return 0
		})
	}
	collision := slowIf(func(n uint64) bool { return n <= slowProbes })
	hiccups := slowIf(func(n uint64) bool { return n%4 != 0 })
	oneQueue := slowIf(func(uint64) bool { return true })
	if collision != 1 || hiccups != 0 || oneQueue > 12 {
		t.Fatalf("it was replaced %d times for one collision, %d for hiccups, and %d where all share a queue", collision, hiccups, oneQueue)
	}
}
