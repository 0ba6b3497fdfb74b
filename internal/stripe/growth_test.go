package stripe

import (
	"testing"
	"time"
)

func grow(rate func(links int) float64, saturated bool) int {
	const tick = 10 * time.Millisecond
	var g Growth
	o := Observation{At: time.Unix(1e9, 0), Saturated: saturated}
	for range 5 * time.Second / tick {
		o.At, o.Delivered = o.At.Add(tick), o.Delivered+int64(rate(g.Links())*tick.Seconds())
		g.Observe(o)
	}
	return g.Links()
}

func TestABundleGrowsWhileMoreLinksBringMoreSpeed(t *testing.T) {
	for useful, want := range map[int]int{1: InitialLinks, 8: InitialLinks, 12: 16, 32: 32, 1000: MaxLinks} {
		if got := grow(func(links int) float64 { return 60e6 * float64(min(links, useful)) }, true); got != want {
			t.Errorf("with room for %d flows it settled on %d links, want %d", useful, got, want)
		}
	}
}

func TestABundleThatIsNotTheBottleneckStaysSmall(t *testing.T) {
	if got := grow(func(links int) float64 { return 60e6 * float64(links) }, false); got != InitialLinks {
		t.Fatalf("it grew to %d links", got)
	}
}
