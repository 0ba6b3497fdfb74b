package stripe

import (
	"testing"
	"time"
)

// shareFast returns the share of a minute's ticks in which the path counts as fast.
func shareFast(rate func(tick int, fast bool) float64) float64 {
	const ticks = 6000
	var pace Pace
	var fast float64
	for tick := range ticks {
		pace.Observe(time.Unix(0, 0).Add(time.Duration(tick)*10*time.Millisecond), rate(tick, pace.Fast()))
		if pace.Fast() {
			fast++
		}
	}
	return fast / ticks
}

func TestAFastPathStaysSoThroughAnOddSlowSample(t *testing.T) {
	share := shareFast(func(tick int, _ bool) float64 {
		if tick%10 >= 8 {
			return 100e6
		}
		return 2e9
	})
	if share < 0.99 {
		t.Fatalf("it counts as fast for %.3f of the time", share)
	}
}

func TestAPathThatIsFastOnlyInBurstsSeldomGetsLargeChunks(t *testing.T) {
	share := shareFast(func(_ int, largeChunks bool) float64 {
		if largeChunks {
			return 60e6
		}
		return 2e9
	})
	if share > 0.02 {
		t.Fatalf("it counts as fast for %.3f of the time", share)
	}
}
