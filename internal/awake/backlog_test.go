package awake

import (
	"runtime"
	"sync"
	"testing"
	"time"
)

func TestTimeThatGoroutinesSpendWaitingForAProcessorCountsAsAPause(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const busy, turn, turns = 300, 4 * time.Millisecond, 2 // Each waits for three times maxGap between its turns.

	start, realStart := Now(), time.Now()
	var working sync.WaitGroup
	for range busy {
		working.Go(func() {
			for range turns {
				runtime.Gosched()
				spin(turn)
			}
		})
	}
	working.Wait()

	counted, passed := Since(start), time.Since(realStart)
	if counted > passed*3/4 {
		t.Fatalf("%v of %v were counted", counted, passed)
	}
}

func spin(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
	}
}
