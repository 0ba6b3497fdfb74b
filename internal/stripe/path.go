package stripe

import (
	"math"
	"time"
)

// pathMemory is the age at which a sample of a path's rate has lost two thirds of its weight, on top of ten round trips.
const pathMemory = 100 * time.Millisecond

// Path is what the lanes between one pair of interfaces have in common. The zero value is ready for use.
//
// They may share a bottleneck, and TCP shares that unevenly from one moment to the next. So the rate of one lane says
// little of when its next chunk will arrive, and an idle lane may be behind a full queue. The path's rate and load say more.
type Path struct {
	bytes, spent float64   // decayed sums over the time in which it had a load
	counted      time.Time // the end of the time that spent covers
	measured     time.Time

	// The scheduler sets these anew for each choice, from the usable lanes.
	lanes, measuredLanes int
	load                 int64   // bytes that have yet to arrive
	laneRates            float64 // their sum
	soonestLane          float64 // the least that Lane.finish gives
}

// Rate returns the measured speed in bytes a second, or 0 before the first receipt.
func (p *Path) Rate() float64 {
	if p.spent == 0 {
		return 0
	}
	return p.bytes / p.spent
}

// measure folds in a chunk that has arrived.
func (p *Path) measure(f flight, rtt time.Duration) {
	// Neither the time before the chunk was assigned nor the round trip was spent sending it.
	p.counted = later(p.counted, f.at.Add(rtt))

	age := max(0, f.ended.Sub(p.measured))
	memory := math.Exp(-age.Seconds() / (pathMemory + 10*rtt).Seconds())
	p.bytes = p.bytes*memory + float64(f.size)
	p.spent = p.spent*memory + max(f.ended.Sub(p.counted), time.Microsecond).Seconds()
	p.counted, p.measured = later(p.counted, f.ended), later(p.measured, f.ended)
}
