package stripe

import (
	"testing"
	"time"
)

type path struct {
	Growth
	Observation
}

// run returns the number of links that the bundle had for most of the time.
func (p *path) run(duration time.Duration, saturated bool, rate func(links int) float64) (usual int) {
	const tick = 10 * time.Millisecond
	ticks := map[int]int{}
	for range duration / tick {
		p.At, p.Bytes = p.At.Add(tick), p.Bytes+int64(rate(p.Links())*tick.Seconds())
		p.Chunks, p.Busy, p.Saturated = p.Bytes>>20, true, saturated
		p.Observe(p.Observation)
		if ticks[p.Links()]++; ticks[p.Links()] > ticks[usual] {
			usual = p.Links()
		}
	}
	return usual
}

func flows(useful int) func(int) float64 {
	return func(links int) float64 { return 60e6 * float64(min(links, useful)) }
}

func TestABundleGrowsWhileMoreLinksBringMoreSpeed(t *testing.T) {
	for useful, want := range map[int]int{1: InitialLinks, 8: InitialLinks, 12: 16, 32: 32, 1000: MaxLinks} {
		if got := new(path).run(10*time.Second, true, flows(useful)); got != want {
			t.Errorf("with room for %d flows it settled on %d links, want %d", useful, got, want)
		}
	}
}

func TestABundleThatIsNotTheBottleneckStaysSmall(t *testing.T) {
	if got := new(path).run(10*time.Second, false, flows(1000)); got != InitialLinks {
		t.Fatalf("it grew to %d links", got)
	}
}

func TestABundleShrinksWhenItsLinksStopHelping(t *testing.T) {
	for _, saturated := range []bool{true, false} {
		var p path
		before := p.run(10*time.Second, true, flows(32))
		if after := p.run(time.Minute, saturated, flows(8)); before != 32 || after != InitialLinks {
			t.Errorf("it went from %d links to %d", before, after)
		}
	}
}

func TestSlowStartIsNotMistakenForAGain(t *testing.T) {
	var p path
	rate, widest := 1e6, 0
	p.run(10*time.Second, true, func(links int) float64 {
		rate, widest = min(rate*1.03, 1e9), max(widest, links)
		return rate
	})
	if widest > 2*InitialLinks || p.Links() != InitialLinks {
		t.Fatalf("it grew to %d links and ended with %d", widest, p.Links())
	}
}

func TestLinksThatTheirBuffersHoldBackAreDoubledWithNoTrial(t *testing.T) {
	for rate, want := range map[int64]int{120e6: InitialLinks, 350e6: 2 * InitialLinks} {
		var g Growth
		for tick := range int64(100) {
			bytes := tick * rate / 100
			g.Observe(Observation{At: time.Unix(0, tick*1e7), Bytes: bytes, Chunks: bytes >> 20, RTT: 60 * time.Millisecond, Busy: true})
		}
		if g.Links() != want {
			t.Errorf("%d bytes a second gave %d links", rate, g.Links())
		}
	}
}
