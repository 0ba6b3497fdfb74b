package headroom

import (
	"context"
	"runtime"
	"sync"
	"testing"
	"time"
)

func TestNothingIsSpareWhileThisProcessUsesEveryProcessor(t *testing.T) {
	var m Meter
	if m.Spare() != float64(runtime.GOMAXPROCS(0)) {
		t.Fatalf("%v are spare before any sample", m.Spare())
	}
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	var spinning sync.WaitGroup
	defer spinning.Wait()
	defer stop()
	for range runtime.GOMAXPROCS(0) {
		spinning.Go(func() {
			for ctx.Err() == nil {
			}
		})
	}
	for ; m.Spare() > 0.15; time.Sleep(interval / 4) {
		if err := m.Sample(); err != nil || ctx.Err() != nil {
			t.Fatalf("%v are spare: %v", m.Spare(), err)
		}
	}
}

func TestAKernelThatCountsNoIdleTimeLeavesWhatThisProcessDoesNotUse(t *testing.T) {
	start := time.Now()
	earlier, later := sample{at: start}, sample{at: start.Add(time.Second), own: 0.25}
	if spare := spareBetween(earlier, later); spare != allowed()-0.25 {
		t.Errorf("%v of %v are spare", spare, allowed())
	}
	later.counted = true
	if spare := spareBetween(earlier, later); spare != 0 {
		t.Errorf("%v are spare on a machine that was never idle", spare)
	}
}
