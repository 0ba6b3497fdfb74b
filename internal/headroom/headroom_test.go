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
