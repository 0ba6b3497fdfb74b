package stripe

// Which lane gets a chunk. Each lane's finish is an estimate of the seconds until the chunk would have arrived on it.

import (
	"math"
	"time"
)

const (
	// tailTolerance is how much later than the best lane another may finish and still be given a chunk of the tail.
	// Rates are noisy, and waiting for a marginally better lane leaves the rest idle.
	tailTolerance = 1.25

	// A lane within a site counts as fast as the others on its path, unless it has been this many times slower.
	laneNoise = 2.5

	// initialWindow is what a new TCP connection sends in its first round trip: ten segments, as in RFC 6928.
	initialWindow = 14_600
)

// choose returns the lane with room that would finish c first, or nil if c is better off waiting for a busy one.
func (s *Scheduler) choose(now time.Time, c *chunk) *Lane {
	total := s.estimate(now, c)

	var chosen *Lane
	soonest := math.Inf(1)
	for _, l := range s.lanes {
		if !l.usable() {
			continue
		}
		soonest = min(soonest, l.finish)
		if l.hasRoom() && (chosen == nil || l.beats(chosen)) {
			chosen = l
		}
	}

	// The horizon is the time that the rest of the transfer needs anyway. A lane that finishes within it delays nothing.
	horizon := float64(c.Behind) / total
	if chosen == nil || chosen.finish > max(horizon, soonest*tailTolerance) {
		return nil
	}
	return chosen
}

func (l *Lane) beats(other *Lane) bool {
	return l.finish < other.finish || l.finish == other.finish && l.Rate() > other.Rate()
}

// estimate sets each usable lane's finish for c, and returns the rate of them all together.
func (s *Scheduler) estimate(now time.Time, c *chunk) (total float64) {
	size, typical := int64(len(c.Data)), s.typicalRate()
	paths := s.surveyPaths()
	small := !s.bulk(c)

	for _, l := range s.lanes {
		if !l.usable() {
			continue
		}
		rate := l.expectedRate(typical)
		total += rate
		load := l.load - l.presumed(now)
		l.path.load += load
		l.finish = float64(load+size) / rate
		if small && l.rtt >= FarRTT && l.Rate() == 0 {
			l.finish = slowStart(load+size, l.rtt)
		}
		l.path.soonestLane = min(l.path.soonestLane, l.finish)
	}

	// Between paths, the path's own rate and load decide. Its lanes keep their order among themselves.
	if paths > 1 {
		total = 0
	}
	for _, l := range s.lanes {
		if !l.usable() {
			continue
		}
		if paths > 1 {
			p := l.path
			rate := p.Rate()
			if p.measuredLanes == 0 {
				rate = typical * float64(p.lanes)
			}
			total += rate / float64(p.lanes)
			l.finish = l.finish / p.soonestLane * float64(p.load+size) / rate
		}
		l.finish += l.rtt.Seconds() / 2
	}
	return total
}

// surveyPaths sums up each path's usable lanes, and returns how many paths have any.
func (s *Scheduler) surveyPaths() (paths int) {
	for _, l := range s.lanes {
		p := l.path
		p.lanes, p.measuredLanes, p.load = 0, 0, 0
		p.laneRates, p.soonestLane = 0, math.Inf(1)
	}
	for _, l := range s.lanes {
		if !l.usable() {
			continue
		}
		p := l.path
		if p.lanes == 0 {
			paths++
		}
		p.lanes++
		if l.Rate() > 0 {
			p.measuredLanes++
			p.laneRates += l.Rate()
		}
	}
	return paths
}

// expectedRate needs surveyPaths. Between sites each lane has its own, which grows with what it has carried.
func (l *Lane) expectedRate(typical float64) float64 {
	if l.path.measuredLanes == 0 {
		return typical
	}
	own, mean := l.Rate(), l.path.laneRates/float64(l.path.measuredLanes)
	if own > 0 && (l.rtt >= FarRTT || own*laneNoise < mean) {
		return own
	}
	return mean
}

// slowStart returns the seconds for which a new connection holds back so many bytes.
func slowStart(bytes int64, rtt time.Duration) float64 {
	return math.Log2(1+float64(bytes)/initialWindow) * rtt.Seconds()
}

// typicalRate returns the mean rate of the measured, usable lanes.
func (s *Scheduler) typicalRate() float64 {
	var sum, measured float64
	for _, l := range s.lanes {
		if l.usable() && l.Rate() > 0 {
			sum += l.Rate()
			measured++
		}
	}
	if measured == 0 {
		return assumedRate
	}
	return sum / measured
}

// dueForTrial returns an idle lane that, or whose path, was far slower than the chosen one when last measured, a while ago.
// It is measured again with a spare copy, which delays nothing if it is still slow.
func (s *Scheduler) dueForTrial(now time.Time, chosen *Lane) *Lane {
	for _, l := range s.lanes {
		idle := l.usable() && l.flights() == 0 && now.Sub(l.measured) > staleAfter
		// Between sites a lane that has carried little always looks slow, and copies would take from a link that is scarce.
		slowLane := l.rtt < FarRTT && l.Rate() < chosen.Rate()/2
		slow := slowLane || l.path.Rate() < chosen.path.Rate()/2
		if idle && slow && l.Rate() > 0 {
			return l
		}
	}
	return nil
}
