package stripe

import (
	"math/bits"
	"time"
)

const (
	// fastRate, in bytes a second, is about what one core can copy, seal and send.
	fastRate = 400e6
	// A path is fast once the last fastSamples all were, and slow again once most of them were not.
	fastSamples = 5
	// A shaper lets small chunks pass in bursts, so a slow path looks fast until it gets large ones. This is how often it does.
	paceRetry = 3 * time.Second
)

// Pace judges whether a single link carries as much as a core can give it. If so, cutting a transfer into more chunks than
// there are cores gains nothing, and each chunk costs packets and wake-ups. The zero value says that it does not.
type Pace struct {
	samples   uint8 // a bit for each of the latest, set if it was fast
	fast      bool
	nextTrial time.Time
}

// Fast gives the verdict.
func (p *Pace) Fast() bool { return p.fast }

// Observe takes the rate at which some link's path has just delivered.
func (p *Pace) Observe(now time.Time, rate float64) {
	p.samples = p.samples << 1 & (1<<fastSamples - 1)
	if rate >= fastRate {
		p.samples |= 1
	}

	fastCount := bits.OnesCount8(p.samples)
	switch {
	case p.fast && fastCount <= fastSamples/2:
		p.fast, p.nextTrial = false, now.Add(paceRetry)
	case fastCount == fastSamples && !now.Before(p.nextTrial):
		p.fast = true
	}
}
